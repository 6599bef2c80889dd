//! A header that parses puts every row inside its block, and no column over another.

#![no_main]

use libfuzzer_sys::fuzz_target;
use potluck_core::Error;
use potluck_shm::block::Layout;

fuzz_target!(|input: (u64, u32, u32, &[u8])| {
    // The block may be far longer than the input: only its header is read.
    let (block_len, from, to, bytes) = input;
    let read = |at: usize, into: &mut [u8]| {
        let found = bytes.get(at..at + into.len()).ok_or_else(|| Error::internal("overrun"))?;
        into.copy_from_slice(found);
        Ok(())
    };
    let Ok(layout) = Layout::parse(block_len as usize, read) else { return };
    let (rows, columns) = (layout.header().rows, layout.header().columns.len());
    let mut end = 0;
    for (column, start) in layout.starts().enumerate() {
        let all = layout.span(column, 0..rows).unwrap();
        assert!(start == all.start && start % 64 == 0 && end <= start && start <= all.end);
        match layout.span(column, from..to) {
            Some(some) => assert!([start, some.start, some.end, all.end].is_sorted()),
            None => assert!(from > to || to > rows),
        }
        end = all.end;
    }
    assert!(end <= layout.size() && layout.size() as u64 <= block_len);
    assert_eq!(layout.span(columns, 0..0), None);
});
