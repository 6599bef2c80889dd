use std::ops::Range;
use std::time::Duration;

use potluck_core::ErrorKind::{self, Cancelled, Internal, InvalidArgument, Unavailable};
use potluck_core::batching::{BatchScheduler, Options, PaddedBatch};
use potluck_core::retrier::Retrier;
use proptest::prelude::*;

type Scheduler = BatchScheduler<u8, usize>;

fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

/// Batches of 10 rows that wait 100 µs.
fn scheduler(max_enqueued_batches: u32, split: bool) -> Scheduler {
    let options = Options { batch_timeout: us(100), ..Options::new(10) };
    Scheduler::new(Options { max_enqueued_batches, split, ..options }).unwrap()
}

fn add(scheduler: &mut Scheduler, task: usize, size: u32) -> Result<(), ErrorKind> {
    scheduler.schedule(0, &task, size, us(0)).map_err(|error| error.kind)
}

fn drain(scheduler: &mut Scheduler, now: u64) -> Vec<Vec<(usize, Range<u32>)>> {
    std::iter::from_fn(|| scheduler.next_batch(us(now)))
        .map(|batch| batch.into_iter().map(|piece| (piece.task, piece.rows)).collect())
        .collect()
}

#[test]
fn the_open_batch_runs_when_its_first_task_has_waited() {
    let mut scheduler = scheduler(10, false);
    scheduler.schedule(0, &0, 1, us(5)).unwrap();
    scheduler.schedule(0, &1, 2, us(90)).unwrap();
    assert_eq!(scheduler.due(), Some(us(105)));
    assert!(drain(&mut scheduler, 104).is_empty());
    assert_eq!(drain(&mut scheduler, 105), [[(0, 0..1), (1, 0..2)]]);
    assert_eq!(scheduler.due(), None);
}

#[test]
fn a_batch_is_padded_with_its_first_row_and_its_results_leave_the_padding_out() {
    let options = Options { allowed_batch_sizes: vec![2, 5, 8], split: true, ..Options::new(8) };
    let mut scheduler = Scheduler::new(options.clone()).unwrap();
    add(&mut scheduler, 0, 10).and_then(|()| add(&mut scheduler, 1, 1)).unwrap();
    scheduler.next_batch(us(0)).unwrap();
    let batch = PaddedBatch::new(scheduler.next_batch(us(0)).unwrap(), &options);
    assert_eq!((batch.real_rows(), batch.rows()), (3, 5));
    assert!(batch.inputs().eq([(&0, 8..10), (&1, 0..1), (&0, 8..9), (&0, 8..9)]));
    assert!(batch.outputs().map(|(piece, rows)| (piece.task, rows)).eq([(0, 0..2), (1, 2..3)]));
}

#[test]
fn without_a_timeout_a_free_runner_takes_what_there_is() {
    let mut scheduler = Scheduler::new(Options::new(10)).unwrap();
    assert_eq!(scheduler.capacity(), 100);
    add(&mut scheduler, 0, 1).unwrap();
    assert_eq!(drain(&mut scheduler, 0), [[(0, 0..1)]]);
}

#[test]
fn a_full_queue_refuses_and_full_batches_run_in_order() {
    let mut scheduler = scheduler(2, false);
    add(&mut scheduler, 0, 6).unwrap();
    add(&mut scheduler, 1, 6).unwrap();
    assert_eq!(add(&mut scheduler, 2, 5), Err(Unavailable));
    assert_eq!((scheduler.capacity(), scheduler.num_enqueued()), (4, 2));
    add(&mut scheduler, 3, 4).unwrap();
    assert_eq!(drain(&mut scheduler, 0), [vec![(0, 0..6)], vec![(1, 0..6), (3, 0..4)]]);
}

#[test]
fn tasks_that_can_never_fit_are_invalid() {
    for (split, size) in [(false, 0), (false, 11), (true, 21)] {
        assert_eq!(add(&mut scheduler(2, split), 0, size), Err(InvalidArgument));
    }
}

#[test]
fn the_first_piece_of_a_split_task_fills_the_open_batch() {
    let mut scheduler = scheduler(3, true);
    add(&mut scheduler, 0, 7).unwrap();
    assert_eq!(add(&mut scheduler, 1, 24), Err(Unavailable));
    add(&mut scheduler, 1, 15).unwrap();
    assert_eq!((scheduler.num_enqueued(), scheduler.rows_enqueued()), (2, 22));
    let batches = [vec![(0, 0..7), (1, 0..3)], vec![(1, 3..13)], vec![(1, 13..15)]];
    assert_eq!(drain(&mut scheduler, 100), batches);
}

#[test]
fn allowed_sizes_rise_to_the_maximum() {
    let with = |sizes: &[u32]| Options { allowed_batch_sizes: sizes.into(), ..Options::new(8) };
    assert_eq!([1, 2, 3, 8].map(|rows| with(&[2, 8]).padded(rows)), [2, 2, 8, 8]);
    assert_eq!(with(&[]).padded(3), 3);
    let no_queue = Options { max_enqueued_batches: 0, ..Options::new(8) };
    let bad_sizes = [&[4][..], &[4, 2, 8], &[8, 8], &[0, 8], &[8, 16]].map(with);
    for options in bad_sizes.into_iter().chain([Options::new(0), no_queue]) {
        assert_eq!(Scheduler::new(options).unwrap_err().kind, InvalidArgument);
    }
}

#[test]
fn queues_take_turns_and_closing_drains_them() {
    let mut scheduler = scheduler(10, false);
    for (task, key) in [0, 0, 0, 1, 1, 2].into_iter().enumerate() {
        scheduler.schedule(key, &task, 6, us(0)).unwrap();
    }
    scheduler.close();
    assert_eq!(add(&mut scheduler, 9, 1), Err(Cancelled));
    let order: Vec<_> = drain(&mut scheduler, 0).iter().map(|batch| batch[0].0).collect();
    assert_eq!(order, [0, 3, 5, 1, 4, 2]);
}

proptest! {
    #[test]
    fn every_accepted_row_runs_once_in_order_with_its_own_kind(
        steps in prop::collection::vec((0..3_u8, 1..35_u32, any::<bool>()), 0..80),
        split: bool,
    ) {
        let mut scheduler = scheduler(3, split);
        let (mut accepted, mut batches) = (Vec::new(), Vec::new());
        for (task, &(key, size, run)) in steps.iter().enumerate() {
            let now = us(task as u64 * 30);
            accepted.push(scheduler.schedule(key, &task, size, now).map_or(0, |()| size));
            prop_assert!(scheduler.rows_enqueued() <= 3 * 30);
            batches.extend(run.then(|| scheduler.next_batch(now)).flatten());
        }
        batches.extend(std::iter::from_fn(|| scheduler.next_batch(Duration::MAX)));
        let mut ran = vec![0; steps.len()];
        for batch in &batches {
            prop_assert!(batch.iter().map(|piece| piece.rows.len()).sum::<usize>() <= 10);
            for piece in batch {
                prop_assert_eq!(steps[piece.task].0, steps[batch[0].task].0);
                prop_assert_eq!(piece.rows.start, ran[piece.task]);
                prop_assert_eq!(piece.is_last, piece.rows.end == accepted[piece.task]);
                ran[piece.task] = piece.rows.end;
            }
        }
        prop_assert_eq!(ran, accepted);
    }
}

/// The times of the attempts in µs, when each fails until number `success`.
fn attempts(retrier: Retrier, failure: ErrorKind, success: usize) -> Vec<u128> {
    let next = |now: &Duration| Some(*now + retrier.pause(failure, *now)?);
    std::iter::successors(Some(us(0)), next).take(success).map(|now| now.as_micros()).collect()
}

fn retrier(max_time: u64, delay: u64) -> Retrier {
    Retrier { max_time: us(max_time), delay: us(delay) }
}

#[test]
fn only_unavailable_is_retried() {
    for kind in [InvalidArgument, Cancelled, Internal] {
        assert_eq!(attempts(Retrier::default(), kind, 9), [0]);
    }
}

#[test]
fn retries_succeed_exactly_within_the_budget() {
    for (budget, success) in (1..=4).flat_map(|budget| [(budget, 1), (budget, 2)]) {
        let made = attempts(retrier(budget, 1), Unavailable, success).len();
        assert_eq!(made == success, budget >= success as u64);
    }
    assert_eq!(attempts(retrier(100, 7), Unavailable, 3), [0, 7, 14]);
}

#[test]
fn a_queue_that_stays_full_is_given_up() {
    for (retrier, count) in [(Retrier::default(), 100), (retrier(100, 7), 15), (retrier(0, 1), 1)] {
        assert_eq!(attempts(retrier, Unavailable, usize::MAX).len(), count);
    }
}
