//! The stored format of an entry and of a pack.

use std::io;

use potluck_cache::entry::{ALIGNMENT, Encoded, Head, Layout};
use potluck_cache::{About, Access, FileState, Key, Stamp, State, Store};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const KEY: Key = Key { function: 1, call: 2 << 64 | 3 };

fn files() -> Vec<Stamp> {
    let state = State::File(FileState { size: 3, inode: 4, modified: 5, changed: 6 });
    vec![Stamp { path: b"a.jpg".into(), state }]
}

fn write(parts: &[Vec<u8>], start: u64) -> Vec<u8> {
    let slices: Vec<_> = parts.iter().map(Vec::as_slice).collect();
    let encoded = Encoded::new(7, files(), &slices).unwrap();
    let bytes = encoded.write(KEY, start, |pieces| pieces.concat());
    assert!(encoded.max_size() >= bytes.len() as u64);
    bytes
}

fn read(key: Key, bytes: &[u8], start: u64) -> io::Result<(Head, Vec<Vec<u8>>)> {
    let layout = Layout::parse(bytes, start, start + bytes.len() as u64)?;
    if !layout.is_whole(key, &bytes[..layout.size]) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    assert!(
        layout.parts.iter().skip(1).all(|it| (start + it.start as u64).is_multiple_of(ALIGNMENT))
    );
    Ok((layout.head, layout.parts.into_iter().map(|part| bytes[part].to_vec()).collect()))
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn version_2_keeps_its_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path(), None).unwrap();
    let entry = Encoded::new(7, files(), &[b"first", b"second"]).unwrap();
    let about = About { name: "load".into(), outline: vec![("size".into(), "3".into())] };
    store.put(KEY, &about, &entry).unwrap().unwrap().publish().unwrap();
    drop(store);

    let root = directory.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let folder = root.join("00000000000000000000000000000001");
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let stored: Vec<_> = paths.iter().map(|it| hexadecimal(&std::fs::read(it).unwrap())).collect();
    let pack = "504c4b5041434b324600000000000000b9ffffffffffffff2e0fbc040d9116c51000000007010561\
                2e6a70670303040a0c0205066669727374000000000000007365636f6e64";
    assert_eq!(stored, ["030000000000000018000000", pack, "046c6f6164010473697a650133"]);
}

#[test]
fn a_change_to_any_bit_to_the_length_or_to_the_key_is_noticed() {
    // The first part ends where the second must begin, so there is no padding.
    let bytes = write(&[vec![1; 36], vec![2; 9]], 0);
    assert!(read(KEY, &bytes, 0).is_ok() && bytes.len() == 64 + 9);
    for bit in 0..8 * bytes.len() {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(read(KEY, &damaged, 0).is_err(), "bit {bit}");
    }
    assert!((0..bytes.len()).all(|length| read(KEY, &bytes[..length], 0).is_err()));
    assert!(read(Key { call: KEY.call ^ 1 << 100, ..KEY }, &bytes, 0).is_err());
}

#[test]
fn an_entry_is_found_only_once_it_is_published() {
    let directory = tempfile::tempdir().unwrap();
    let [writer, reader] = [(); 2].map(|()| Store::create(directory.path(), None).unwrap());
    let large = vec![5; 1 << 20];
    let parts = [&b"pickle"[..], &large];
    let written = writer.put(KEY, &About::default(), &Encoded::new(1, vec![], &parts).unwrap());
    let written = written.unwrap().unwrap();
    assert!([&writer, &reader].iter().all(|it| it.find(KEY, Access::Read).is_none()));
    written.publish().unwrap();

    let mut own = reader.find(KEY, Access::ReadAndWrite).unwrap();
    own.memory.bytes_mut().unwrap().fill(0);
    let viewed = reader.find(KEY, Access::Read).unwrap();
    writer.clear(KEY.function).unwrap();
    assert_eq!(viewed.memory.bytes()[viewed.layout.parts[1].clone()], large);
    assert!(reader.find(KEY, Access::Read).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_is_read(parts in vec(vec(any::<u8>(), 0..300), 0..6), start in 0..200u64) {
        let lengths = parts.iter().map(|part| part.len() as u64).collect();
        let head = Head { compute_time: 7, files: files(), lengths };
        prop_assert_eq!(read(KEY, &write(&parts, start), start).unwrap(), (head, parts));
    }
}
