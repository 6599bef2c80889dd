use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use potluck_core::shared_window::{SharedWindow, Source, Stats};
use potluck_core::{Error, ErrorKind, Result};

trait Integers: Source<Element = u64, Error = Error> + Sync {}
impl<S: Source<Element = u64, Error = Error> + Sync> Integers for S {}

fn counting(room: u64) -> SharedWindow<impl Integers> {
    let next = AtomicU64::new(0);
    SharedWindow::new(move || Ok(Some((next.fetch_add(1, Relaxed), 8))), room * 8)
}

fn scripted(script: Vec<Result<(u64, u64)>>) -> SharedWindow<impl Integers> {
    let script = Mutex::new(script.into_iter());
    SharedWindow::new(move || script.lock().unwrap().next().transpose(), 64)
}

fn read(window: &SharedWindow<impl Integers>, trainer: &str, count: usize) -> Vec<u64> {
    (0..count).map(|_| *window.get(trainer).unwrap().unwrap()).collect()
}

fn in_ten_threads(work: impl Fn(usize) -> Vec<u64> + Sync) -> Vec<Vec<u64>> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..10).map(|n| scope.spawn(move || work(n))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn trainers_that_take_turns_read_everything() {
    let window = counting(128);
    for value in 0..10 {
        for trainer in 0..10 {
            assert_eq!(read(&window, &trainer.to_string(), 1), [value]);
        }
    }
}

#[test]
fn slow_and_new_trainers_go_on_from_the_oldest_element() {
    let window = counting(5);
    assert_eq!(read(&window, "slow", 1), [0]);
    assert_eq!(read(&window, "fast", 20), Vec::from_iter(0..20));
    assert_eq!(read(&window, "slow", 1), [15]);
    assert_eq!(read(&window, "fast", 80), Vec::from_iter(20..100));
    assert_eq!(read(&window, "slow", 1), [95]);
    for newcomer in 0..100 {
        assert_eq!(read(&window, &newcomer.to_string(), 1), [95]);
    }
}

#[test]
fn any_trainer_extends() {
    let window = counting(1);
    for (trainer, first) in [("A", 0), ("B", 2), ("A", 4), ("B", 6), ("C", 8)] {
        assert_eq!(read(&window, trainer, 3), [first, first + 1, first + 2]);
    }
}

#[test]
fn only_the_extender_misses() {
    let window = counting(128);
    read(&window, "A", 10);
    assert_eq!(window.stats(), Stats { hits: 0, misses: 10, bytes: 80 });
    read(&window, "B", 10);
    assert_eq!(window.stats(), Stats { hits: 10, misses: 10, bytes: 80 });
}

#[test]
fn bytes_stop_at_exactly_full() {
    let window = counting(5);
    for bytes in [8, 16, 24, 32, 40, 40, 40] {
        read(&window, "A", 1);
        assert_eq!(window.stats().bytes, bytes);
    }
}

#[test]
fn concurrent_trainers_only_move_forward() {
    let window = counting(3);
    let pausing = |trainer: usize| {
        thread::sleep(Duration::from_micros(rand::random_range(0..100)));
        read(&window, &trainer.to_string(), 1)[0]
    };
    for values in in_ten_threads(|trainer| (0..200).map(|_| pausing(trainer)).collect()) {
        assert!(values.is_sorted_by(|a, b| a < b), "{values:?}");
    }
}

#[test]
fn callers_with_one_id_split_the_sequence() {
    let window = counting(3);
    let mut values = in_ten_threads(|_| read(&window, "A", 100)).concat();
    values.sort_unstable();
    assert_eq!(values, Vec::from_iter(0..1000));
}

#[test]
fn errors_go_to_the_extender_and_a_finite_source_ends() {
    let error = Error::cancelled("from the source");
    let window = scripted((0..3).flat_map(|n| [Ok((n, 8)), Err(error.clone())]).collect());
    for value in 0..3 {
        assert_eq!(read(&window, "first", 1), [value]);
        assert_eq!(window.get("first"), Err(error.clone()));
    }
    assert_eq!(window.get("first"), Ok(None));
    assert_eq!(read(&window, "later", 3), [0, 1, 2]);
    assert_eq!(window.get("later"), Ok(None));
    assert_eq!(window.stats(), Stats { hits: 3, misses: 3, bytes: 24 });
}

#[test]
fn bad_input_leaves_the_window_usable() {
    let window = scripted(vec![Ok((0, 65)), Ok((1, 64))]);
    assert_eq!(window.get("").unwrap_err().kind, ErrorKind::InvalidArgument);
    let error = window.get("A").unwrap_err();
    assert_eq!(error, Error::invalid("an element of 65 bytes exceeds max_bytes=64"));
    assert_eq!(read(&window, "A", 1), [1]);
}

#[test]
fn a_running_source_blocks_neither_cached_reads_nor_cancel() {
    let (values, queue) = mpsc::channel();
    let (entered, entries) = mpsc::channel();
    let queue = Mutex::new(queue);
    let source = || {
        entered.send(()).unwrap();
        Ok(Some((queue.lock().unwrap().recv().unwrap(), 8)))
    };
    let window = SharedWindow::new(source, 64);
    values.send(0_u64).unwrap();
    assert_eq!(read(&window, "A", 1), [0]);
    let error = Error::internal("stop");
    thread::scope(|scope| {
        let extender = scope.spawn(|| window.get("A"));
        assert_eq!(entries.iter().take(2).count(), 2);
        assert_eq!(read(&window, "B", 1), [0]);
        assert_eq!(window.get_interruptibly("B", || Err(error.clone())), Err(error.clone()));
        let waiter = scope.spawn(|| window.get("B"));
        window.cancel(error.clone());
        assert_eq!(waiter.join().unwrap(), Err(error.clone()));
        assert!(!extender.is_finished());
        values.send(1).unwrap();
        assert_eq!(extender.join().unwrap(), Err(error.clone()));
    });
    assert!(window.is_cancelled());
    assert_eq!(window.get("cached"), Err(error));
}

#[test]
fn a_panicking_source_gives_up_its_turn() {
    let calls = AtomicU64::new(0);
    let source = || {
        assert_ne!(calls.fetch_add(1, Relaxed), 0);
        Ok(Some((7, 8)))
    };
    let window = SharedWindow::new(source, 64);
    assert!(thread::scope(|scope| scope.spawn(|| window.get("A")).join()).is_err());
    assert_eq!(read(&window, "A", 1), [7]);
}
