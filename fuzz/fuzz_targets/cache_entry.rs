//! Damages a pack, its index and the files beside them. A store then finds what was stored or
//! nothing, and takes new entries. An entry that parses lies within its bytes.

#![no_main]

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libfuzzer_sys::fuzz_target;
use potluck_cache::entry::{Encoded, Layout};
use potluck_cache::{About, Access, Key, Stamp, State, Store};

/// The number of a file, a place in it, and the bytes to write there. No bytes cut it off there.
type Damage<'a> = (u8, u8, &'a [u8]);

fn key(number: u8) -> Key {
    Key { function: 1, call: u128::from(number + 1) << 64 | u128::from(number + 1) }
}

fn put(store: &Store, number: u8) {
    let parts = [&[number; 5][..], &[number; 9]];
    let files = vec![Stamp { path: b"/no such file".into(), state: State::Absent }];
    let entry = Encoded::new(1, files, &parts).unwrap();
    // Damage to the ledger may have lowered the limit.
    if let Some(written) = store.put(key(number), &About::default(), &entry).unwrap() {
        written.publish().unwrap();
    }
}

fn check(store: &Store, number: u8, access: Access) {
    if let Some(found) = store.find(key(number), access) {
        let parts = found.layout.parts.iter().map(|part| &found.memory.bytes()[part.clone()]);
        assert!(parts.eq([&[number; 5][..], &[number; 9]]));
    }
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    let Ok(inside) = path.read_dir() else { return vec![path.into()] };
    let mut files: Vec<_> = inside.flat_map(|it| files_in(&it.unwrap().path())).collect();
    files.sort();
    files
}

fuzz_target!(|input: (Vec<Damage>, u16, &[u8])| {
    let (damages, start, bytes) = input;
    if let Ok(layout) = Layout::parse(bytes, start.into(), u64::from(start) + bytes.len() as u64) {
        assert!(layout.parts.iter().all(|part| part.end <= layout.size));
        layout.is_whole(key(0), &bytes[..layout.size]);
    }

    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path(), None).unwrap();
    (0..3).for_each(|number| put(&store, number));
    drop(store);
    let files = files_in(directory.path());
    for (file, at, bytes) in damages {
        let path = &files[usize::from(file) % files.len()];
        let file = std::fs::File::options().write(true).open(path).unwrap();
        let at = at.into();
        if bytes.is_empty() { file.set_len(at) } else { file.write_all_at(bytes, at) }.unwrap();
    }
    let store = Store::create(directory.path(), None).unwrap();
    for number in 0..4 {
        check(&store, number, Access::Read);
        put(&store, number);
        check(&store, number, Access::ReadAndWrite);
    }
    store.functions().unwrap();
    store.summary().unwrap();
});
