//! The size limit, and which entries stay under it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use potluck_cache::entry::Index;
use potluck_cache::{Key, Store};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

const VALUE: &[u8] = &[7; 16_000];
/// This holds about 300 values.
const LIMIT: u64 = 300 * 16_384;

/// Looks an entry up, and offers it to the store if it is missing. Returns whether it was a hit.
fn request(store: &Store, function: u128, number: u128) -> bool {
    // Both halves of a key are digests, and the store tells keys apart by a few of their bits.
    let digest = |text: String| xxhash_rust::xxh3::xxh3_128(text.as_bytes());
    let key =
        Key { function: digest(format!("f{function}")), arguments: digest(number.to_string()) };
    let is_hit = store.find(key).is_some();
    if !is_hit {
        let lengths = vec![VALUE.len() as u64];
        let index = Index { key, name: "f".into(), compute_time: 1, files: vec![], lengths };
        store.put(&index, &[VALUE]).unwrap();
    }
    is_hit
}

/// Returns the share of hits in each epoch.
fn epochs(store: &Store, function: u128, length: u128, count: usize, shuffle: bool) -> Vec<f64> {
    let (mut order, mut random) = (Vec::from_iter(0..length), StdRng::seed_from_u64(1));
    let epoch = |_| {
        if shuffle {
            order.shuffle(&mut random);
        }
        let hits = order.iter().filter(|&&number| request(store, function, number)).count();
        hits as f64 / length as f64
    };
    (0..count).map(epoch).collect()
}

fn disk_usage(path: &Path) -> u64 {
    let inside = path.read_dir().into_iter().flatten().flatten();
    let own = path.metadata().map_or(0, |found| found.blocks() * 512);
    own + inside.map(|entry| disk_usage(&entry.path())).sum::<u64>()
}

#[test]
fn epochs_over_twice_the_limit_hit_half_the_time() {
    for shuffle in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
        let shares = epochs(&store, 1, 600, 8, shuffle);
        assert!(shares[1..].iter().all(|&share| share >= 0.47), "{shares:?}");
        assert!(disk_usage(directory.path()) <= LIMIT);
    }
}

#[test]
fn unused_entries_give_way_to_a_new_working_set() {
    for (length, shuffle) in [(250, true), (250, false), (100, true)] {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
        epochs(&store, 1, 400, 2, shuffle);
        // A sweep may find room for one more entry, and would otherwise come at any moment.
        store.recount().unwrap();
        request(&store, 1, 400);
        let shares = epochs(&store, 2, length, 5, shuffle);
        assert_eq!(shares[4], 1.0, "{length} entries: {shares:?}");
        assert!(disk_usage(directory.path()) <= LIMIT);
    }
}

#[test]
fn a_scan_that_never_repeats_evicts_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
    epochs(&store, 1, 250, 1, true);
    epochs(&store, 2, 3000, 1, true);
    assert_eq!(epochs(&store, 1, 250, 1, true), [1.0]);
}

#[test]
fn the_limit_holds_for_many_writers() {
    let directory = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for function in 1..=6 {
            let path = directory.path();
            scope.spawn(move || {
                epochs(&Store::create(path, Some(LIMIT)).unwrap(), function, 150, 1, true)
            });
        }
    });
    let used = disk_usage(directory.path());
    assert!((LIMIT * 9 / 10..=LIMIT).contains(&used), "{used} of {LIMIT}");
}

#[test]
fn the_limit_holds_when_many_folders_grow_after_a_sweep() {
    let (directory, limit) = (tempfile::tempdir().unwrap(), 4 * 104 * 16_384);
    let store = Store::create(directory.path(), Some(limit)).unwrap();
    // On ext4, a folder's first block holds 101 names, and the next name adds two blocks.
    for function in 1..=4 {
        epochs(&store, function, 101, 1, false);
    }
    store.recount().unwrap();
    for number in 101..110 {
        for function in 1..=4 {
            request(&store, function, number);
            assert!(disk_usage(directory.path()) <= store.summary().unwrap().bytes.min(limit));
        }
    }
}

#[test]
fn a_lower_limit_shrinks_the_cache_and_is_remembered() {
    let directory = tempfile::tempdir().unwrap();
    epochs(&Store::create(directory.path(), Some(LIMIT)).unwrap(), 1, 250, 1, false);
    let store = Store::create(directory.path(), Some(LIMIT / 3)).unwrap();
    assert!(store.shrink_to_limit().unwrap() > LIMIT / 3);
    assert!(request(&store, 1, 249));
    epochs(&Store::create(directory.path(), None).unwrap(), 1, 250, 1, false);
    let used = disk_usage(directory.path());
    assert!((LIMIT / 4..=LIMIT / 3).contains(&used), "{used} of {}", LIMIT / 3);
}

#[test]
fn a_damaged_ledger_neither_blocks_the_cache_nor_lifts_its_limit() {
    for garbage in [vec![], vec![0xff; 5000], [&b"PLKLEDG1"[..], &[0x7f; 5000]].concat()] {
        let directory = tempfile::tempdir().unwrap();
        epochs(&Store::create(directory.path(), Some(LIMIT)).unwrap(), 1, 200, 1, false);
        let root = directory.path().read_dir().unwrap().next().unwrap().unwrap().path();
        std::fs::write(root.join("ledger"), garbage).unwrap();
        let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
        assert_eq!(store.shrink_to_limit().unwrap(), 0);
        assert!(epochs(&store, 1, 600, 2, false)[1] >= 0.47);
        assert!(disk_usage(directory.path()) <= LIMIT);
    }
}
