//! The size limit, and which entries stay under it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Barrier;

use potluck_cache::entry::Encoded;
use potluck_cache::{About, Access, Key, Store};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

const VALUE: &[u8] = &[7; 16_000];
/// This holds about 300 values.
const LIMIT: u64 = 300 * 16_384;

/// Looks an entry up, and offers it to the store if it is missing. Returns whether it was a hit.
fn request(store: &Store, function: u128, number: u128) -> bool {
    request_value(store, function, number, VALUE)
}

fn request_value(store: &Store, function: u128, number: u128, value: &[u8]) -> bool {
    // The store tells keys apart by a few of their bits, so the call's half must be a digest.
    let half = |seed| twox_hash::XxHash3_64::oneshot_with_seed(seed, &number.to_le_bytes());
    let call = u128::from(half(0)) << 64 | u128::from(half(function as u64));
    let key = Key { function, call };
    let is_hit = store.find(key, Access::ReadAndWrite).is_some();
    if !is_hit {
        let (about, parts) = (About::default(), [value]);
        let written = store.put(key, &about, &Encoded::new(1, vec![], &parts).unwrap()).unwrap();
        written.inspect(|written| written.publish().unwrap());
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
fn a_validation_set_keeps_its_place_beside_a_training_set_that_overflows() {
    for (is_first, epochs_between) in [(true, 1), (false, 1), (false, 4)] {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
        if !is_first {
            epochs(&store, 1, 900, 1, true);
        }
        epochs(&store, 2, 70, 1, false);
        for _ in 0..4 {
            let training = epochs(&store, 1, 900, epochs_between + 1, true);
            assert!(training[epochs_between] > 0.2, "{training:?}");
            assert_eq!(epochs(&store, 2, 70, 1, false), [1.0], "{is_first} {epochs_between}");
        }
        assert!(disk_usage(directory.path()) <= LIMIT);
    }
}

fn files_in(path: &Path) -> usize {
    1 + path
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| files_in(&it.path()))
        .sum::<usize>()
}

#[test]
fn lengthy_a_million_small_entries_take_few_files_and_little_more_than_their_bytes() {
    const ENTRIES: u128 = 1_000_000;
    let (directory, value) = (tempfile::tempdir().unwrap(), [7; 100]);
    // Each epoch of a job has new workers, and each of those has a store.
    for first in (0..ENTRIES).step_by(2000) {
        let store = Store::create(directory.path(), None).unwrap();
        let (about, parts) = (About::default(), [&value[..]]);
        let entry = Encoded::new(100_000, vec![], &parts).unwrap();
        for call in first..first + 2000 {
            store
                .put(Key { function: 1, call }, &about, &entry)
                .unwrap()
                .unwrap()
                .publish()
                .unwrap();
        }
    }
    let store = Store::open(directory.path()).unwrap().unwrap();
    assert_eq!(store.functions().unwrap()[0].entries, ENTRIES as u64);
    assert!(store.find(Key { function: 1, call: ENTRIES - 1 }, Access::Read).is_some());
    assert!(files_in(directory.path()) < 10);
    assert!(disk_usage(directory.path()) < 150 * ENTRIES as u64);
}

#[test]
fn lengthy_very_many_settings_do_not_take_as_many_files() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path(), None).unwrap();
    for function in 1..=520 {
        request_value(&store, function, 0, b"small");
    }
    assert_eq!(store.functions().unwrap().len(), 512);
    assert!(request_value(&store, 520, 0, b"") && !request_value(&store, 1, 0, b""));
}

#[test]
fn the_folder_of_an_earlier_format_counts_and_is_the_first_to_go() {
    let directory = tempfile::tempdir().unwrap();
    let old = directory.path().join(format!("v1-{}", rustix::process::geteuid().as_raw()));
    std::fs::create_dir_all(old.join("function")).unwrap();
    std::fs::write(old.join("function/entry"), vec![1; LIMIT as usize / 2]).unwrap();
    let store = Store::create(directory.path(), Some(LIMIT)).unwrap();
    epochs(&store, 1, 100, 1, false);
    assert!(old.exists());
    assert_eq!(epochs(&store, 1, 250, 2, false)[1], 1.0);
    assert!(!old.exists() && disk_usage(directory.path()) <= LIMIT);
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
fn the_limit_holds_when_many_writers_begin_a_pack_in_the_last_room() {
    const WRITERS: usize = 32;
    let limit = 4 * 16_384;
    for _ in 0..20 {
        let (directory, start) = (tempfile::tempdir().unwrap(), Barrier::new(WRITERS));
        std::thread::scope(|scope| {
            for function in 1..=WRITERS {
                let (store, start) =
                    (Store::create(directory.path(), Some(limit)).unwrap(), &start);
                scope.spawn(move || {
                    start.wait();
                    request(&store, function as u128, 0)
                });
            }
        });
        let used = disk_usage(directory.path());
        assert!(used <= limit, "{used} of {limit}");
    }
}

#[test]
fn the_size_is_never_too_low_while_many_functions_fill_the_last_room() {
    let (directory, limit) = (tempfile::tempdir().unwrap(), 4 * 104 * 16_384);
    let store = Store::create(directory.path(), Some(limit)).unwrap();
    for function in 1..=4 {
        epochs(&store, function, 101, 1, false);
    }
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
    for garbage in [vec![], vec![0xff; 5000], [&b"PLKLEDG2"[..], &[0x7f; 5000]].concat()] {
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
