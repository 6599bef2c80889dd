use potluck_core::task_pool::TaskPool;

/// Task `n` runs on worker `n`.
fn pool(tasks: u32, is_finished: impl Fn(u32) -> bool) -> TaskPool<u32, u32> {
    let mut pool = TaskPool::default();
    (0..tasks).for_each(|n| pool.add(n, n));
    pool.finish(|_, handle| is_finished(*handle));
    pool
}

fn hand_out(pool: &mut TaskPool<u32, u32>, limit: usize) -> Vec<u32> {
    std::iter::from_fn(|| pool.next_finished()).take(limit).map(|(_, handle)| handle).collect()
}

#[test]
fn only_finished_tasks_are_handed_out() {
    let mut pool = pool(3, |n| n == 2);
    assert_eq!((pool.pending().len(), pool.queued()), (2, 1));
    assert_eq!(hand_out(&mut pool, 999), [2]);
}

#[test]
fn what_a_consumer_leaves_stays_queued() {
    for (tasks, first) in [(1000, 999), (1000, 500), (10, 1)] {
        let mut pool = pool(tasks, |_| true);
        assert_eq!(hand_out(&mut pool, first as usize), Vec::from_iter(0..first));
        assert_eq!(hand_out(&mut pool, 999), Vec::from_iter(first..tasks));
    }
}

#[test]
fn reset_returns_the_tasks_of_lost_workers() {
    let mut pool = pool(10, |n| n <= 5);
    assert_eq!(hand_out(&mut pool, 2), [0, 1]);
    assert_eq!(pool.reset_workers(|worker| ![4, 7].contains(worker)), [(7, 7), (4, 4)]);
    assert_eq!(hand_out(&mut pool, 999), [2, 3, 5]);
    assert_eq!(pool.pending(), [(6, 6), (8, 8), (9, 9)]);
}

#[test]
fn a_late_answer_is_ignored() {
    let mut pool = pool(1, |_| false);
    pool.reset_workers(|_| false);
    pool.add(1, 0);
    assert_eq!(pool.take(|worker, handle| (*worker, *handle) == (0, 0)), None);
    assert_eq!(pool.take(|worker, handle| (*worker, *handle) == (1, 0)), Some((1, 0)));
}
