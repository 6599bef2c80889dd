//! An entry that opens asks for no more memory than its file has, and is read the same after it
//! has been written again.

#![no_main]

use libfuzzer_sys::fuzz_target;
use potluck_cache::entry::{Encoded, Index, Reader};
use xxhash_rust::xxh3::xxh3_64;

fn read(bytes: &[u8]) -> Option<(Index, Option<Vec<Vec<u8>>>)> {
    let reader = Reader::open(bytes, bytes.len() as u64).ok()?;
    let index = reader.index().clone();
    assert!(index.lengths.iter().sum::<u64>() < bytes.len() as u64);
    let mut parts: Vec<_> = index.lengths.iter().map(|&length| vec![0; length as usize]).collect();
    let mut slices: Vec<_> = parts.iter_mut().map(Vec::as_mut_slice).collect();
    Some((index, reader.read_into(&mut slices).is_ok().then_some(parts)))
}

fuzz_target!(|input: (&[u8], &[u8])| {
    let (index, rest) = input;
    read(index);
    // No fuzzer guesses a checksum, so the index is also given a prefix that fits it.
    let (length, checksum) = ((index.len() as u32).to_le_bytes(), xxh3_64(index).to_le_bytes());
    let entry = [&b"PLKCACHE\x01\0\0\0"[..], &length, &checksum, index, rest].concat();
    let Some((index, _)) = read(&entry) else { return };

    let mut rest = rest;
    let parts = index.lengths.iter().map(|&length| rest.split_off(..length as usize).unwrap());
    let parts: Vec<_> = parts.collect();
    let mut written = Vec::new();
    Encoded::new(&index, &parts).unwrap().write_to(&mut written).unwrap();
    assert_eq!(read(&written), Some((index, Some(parts.iter().map(|p| p.to_vec()).collect()))));
});
