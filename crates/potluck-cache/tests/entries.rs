//! The stored format of an entry.

use std::io;

use potluck_cache::entry::{Encoded, Index, Reader};
use potluck_cache::{FileState, Key, Stamp};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn index_of(parts: &[Vec<u8>]) -> Index {
    let state = FileState { size: 3, inode: 4, modified: 5, changed: 6 };
    Index {
        key: Key { function: 1, arguments: 2 },
        name: "load".into(),
        compute_time: 7,
        files: vec![Stamp { path: b"a.jpg".into(), state: Some(state) }],
        lengths: parts.iter().map(|part| part.len() as u64).collect(),
    }
}

fn write(parts: &[Vec<u8>]) -> Vec<u8> {
    let slices: Vec<_> = parts.iter().map(Vec::as_slice).collect();
    let encoded = Encoded::new(&index_of(parts), &slices).unwrap();
    let mut bytes = Vec::new();
    encoded.write_to(&mut bytes).unwrap();
    assert_eq!(encoded.size(), bytes.len() as u64);
    bytes
}

fn read(bytes: &[u8]) -> io::Result<(Index, Vec<Vec<u8>>)> {
    let reader = Reader::open(bytes, bytes.len() as u64)?;
    let mut parts: Vec<_> = reader.index().lengths.iter().map(|&n| vec![0; n as usize]).collect();
    let index =
        reader.read_into(&mut parts.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
    Ok((index, parts))
}

#[test]
fn version_1_keeps_its_bytes() {
    let parts = [b"first".to_vec(), Vec::new(), b"third".to_vec()];
    let hexadecimal: String = write(&parts).iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(
        hexadecimal,
        "504c4b4341434845010000001800000063b5a89684cbec9f0102046c6f6164070105612e6a70670103040a0c\
         030500056669727374746869726441e6b736c343967a"
    );
}

#[test]
fn a_change_to_any_bit_or_to_the_length_is_noticed() {
    let bytes = write(&[vec![1; 40], vec![2; 9]]);
    for bit in 0..8 * bytes.len() {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&damaged).is_err(), "bit {bit}");
    }
    assert!((0..bytes.len()).all(|length| read(&bytes[..length]).is_err()));
    assert!(read(&[&bytes[..], &[0]].concat()).is_err());
}

#[test]
fn each_piece_of_a_large_part_is_checked() {
    let bytes = write(&[vec![1; 1_000_000]]);
    assert!(read(&bytes).is_ok());
    for at in (1000..bytes.len()).step_by(200_000) {
        let mut damaged = bytes.clone();
        damaged[at] = 0;
        assert!(read(&damaged).is_err(), "byte {at}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_is_read(parts in vec(vec(any::<u8>(), 0..300), 0..6)) {
        prop_assert_eq!(read(&write(&parts)).unwrap(), (index_of(&parts), parts));
    }
}
