//! The block layout, and gathering rows from blocks in real shared memory.

use potluck_core::{Error, Result};
use potluck_shm::block::{Column, Header, Layout};
use potluck_shm::{Allocation, Allocator, Arena, BufferPool, Part, Region, gather};
use proptest::collection::vec;
use proptest::prelude::*;

fn parse(block: &[u8]) -> Result<Layout> {
    Layout::parse(block.len(), |at, into| {
        let bytes = block.get(at..at + into.len()).ok_or_else(|| Error::internal("overrun"))?;
        into.copy_from_slice(bytes);
        Ok(())
    })
}

fn encode(header: &Header, block_len: usize) -> Vec<u8> {
    let encoded = postcard::to_stdvec(header).unwrap();
    let mut block = [&(encoded.len() as u32).to_le_bytes()[..], &encoded].concat();
    block.resize(block_len, 0);
    block
}

fn header() -> impl Strategy<Value = Header> {
    (0..8_u32).prop_flat_map(|rows| {
        let dense = (0..100_u64).prop_map(Column::Dense);
        let ragged = vec(0..100_u64, rows as usize).prop_map(Column::Ragged);
        (vec(any::<u8>(), 0..20), vec(prop_oneof![dense, ragged], 0..4))
            .prop_map(move |(schema, columns)| Header { rows, schema, columns })
    })
}

struct Blocks {
    arena: Arena,
    allocator: Allocator,
    allocations: Vec<Allocation>,
}

impl Blocks {
    fn new() -> Self {
        Self {
            arena: Arena::create().unwrap(),
            allocator: Allocator::default(),
            allocations: Vec::new(),
        }
    }

    /// Writes a block with a dense column of the rows' lengths, and a ragged one of the rows.
    fn store(&mut self, schema: &str, rows: &[Vec<u8>]) -> Region {
        let lengths = rows.iter().map(|row| row.len() as u64).collect();
        let columns = vec![Column::Dense(1), Column::Ragged(lengths)];
        let layout =
            Layout::new(Header { rows: rows.len() as u32, schema: schema.into(), columns })
                .unwrap();
        let allocation = self.allocator.allocate(layout.size() as u64).unwrap();
        let region = allocation.region;
        self.allocations.push(allocation);
        self.arena.grow(self.allocator.extent()).unwrap();
        let view = self.arena.view(region).unwrap();
        layout.write(&view).unwrap();
        let columns = [rows.iter().map(|row| row.len() as u8).collect(), rows.concat()];
        layout.starts().zip(columns).for_each(|(start, bytes)| view.write(start, &bytes).unwrap());
        region
    }
}

proptest! {
    #[test]
    fn rows_follow_each_other_in_aligned_columns(header in header()) {
        let size = Layout::new(header.clone()).unwrap().size();
        let layout = parse(&encode(&header, size)).unwrap();
        prop_assert_eq!((layout.header(), layout.size()), (&header, size));
        let mut end = 4 + postcard::to_stdvec(&header).unwrap().len();
        for (column, start) in layout.starts().enumerate() {
            prop_assert_eq!(start, end.next_multiple_of(64));
            end = start;
            for row in 0..header.rows {
                let len = match &header.columns[column] {
                    Column::Dense(len) => *len,
                    Column::Ragged(lengths) => lengths[row as usize],
                };
                prop_assert_eq!(layout.span(column, row..row + 1), Some(end..end + len as usize));
                end += len as usize;
            }
            prop_assert_eq!(layout.span(column, 0..header.rows + 1), None);
        }
        prop_assert_eq!(end, size);
        prop_assert_eq!(layout.span(header.columns.len(), 0..0), None);
        prop_assert!(parse(&encode(&header, size - 1)).is_err());
    }

    #[test]
    fn a_damaged_header_never_points_outside_its_block(
        header in header(),
        damage in vec((0..40_usize, any::<u8>()), 1..4),
    ) {
        let mut block = encode(&header, 2_000);
        damage.into_iter().for_each(|(at, byte)| block[at] = byte);
        if let Ok(layout) = parse(&block) {
            for column in 0..layout.header().columns.len() {
                prop_assert!(layout.span(column, 0..layout.header().rows).unwrap().end <= 2_000);
            }
        }
    }

    #[test]
    fn gathering_copies_the_chosen_rows_in_order(
        blocks in vec((vec(vec(any::<u8>(), 0..20), 6), vec(0..6_u32, 0..10)), 1..4),
    ) {
        let (mut stored, mut parts, mut chosen) = (Blocks::new(), Vec::new(), Vec::new());
        for (contents, rows) in blocks {
            chosen.extend(rows.iter().map(|row| contents[*row as usize].clone()));
            parts.push(Part { block: stored.store("alike", &contents), serial: 0, rows });
        }
        let mut pieces = gather(&mut stored.arena, &parts, &BufferPool::default()).unwrap();
        prop_assert_eq!((pieces.len(), pieces[0].rows), (1, chosen.len()));
        let [dense, ragged] = &mut pieces[0].columns[..] else { panic!("there are two columns") };
        let lengths: Vec<_> = chosen.iter().map(|row| row.len() as u64).collect();
        prop_assert!(dense.bytes.bytes_mut().iter().map(|len| u64::from(*len)).eq(lengths.clone()));
        prop_assert_eq!((&dense.lengths, &ragged.lengths), (&None, &Some(lengths)));
        prop_assert_eq!(ragged.bytes.bytes_mut(), chosen.concat());
    }
}

#[test]
fn impossible_headers_are_refused() {
    let cases = [
        (vec![Column::Dense(u64::MAX)], "overflow"),
        (vec![Column::Ragged(vec![u64::MAX, 1])], "overflow"),
        (vec![Column::Dense(u64::MAX / 4); 3], "overflow"),
        (vec![Column::Ragged(vec![1])], "wrong row count"),
        (vec![Column::Dense(1_000)], "it needs"),
    ];
    for (columns, why) in cases {
        let error = parse(&encode(&Header { rows: 2, schema: Vec::new(), columns }, 100));
        assert!(error.unwrap_err().to_string().contains(why));
    }
    assert!(parse(&[0xff; 100]).unwrap_err().to_string().contains("it claims"));
}

#[test]
fn a_change_of_schema_begins_a_new_piece() {
    let mut stored = Blocks::new();
    let part = |schema| Part { block: stored.store(schema, &[vec![1]]), serial: 0, rows: vec![0] };
    let parts = ["a", "a", "b", "a"].map(part);
    let pieces = gather(&mut stored.arena, &parts, &BufferPool::default()).unwrap();
    let found: Vec<_> = pieces.iter().map(|piece| (piece.schema[0], piece.rows)).collect();
    assert_eq!(found, [(b'a', 2), (b'b', 1), (b'a', 1)]);
}

#[test]
fn rows_and_regions_that_do_not_exist_are_errors() {
    let mut stored = Blocks::new();
    let block = stored.store("a", &[vec![1]]);
    let cases = [
        (block, 1, "no row 1"),
        (Region { offset: 1 << 30, ..block }, 0, "outside"),
        (Region { offset: u64::MAX, ..block }, 0, "outside"),
        (Region { len: 2, ..block }, 0, "overrun"),
    ];
    for (block, row, why) in cases {
        let parts = [Part { block, serial: 0, rows: vec![row] }];
        let error = gather(&mut stored.arena, &parts, &BufferPool::default()).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}
