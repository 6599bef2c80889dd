//! Which worker has which task, from submission until the result is handed out.
//!
//! A task is first *pending*, then *finished* and queued, then gone. Workers and
//! handles are matched by equality alone.

use std::collections::VecDeque;

/// Tasks, each a worker `W` and a handle `H` to its result.
#[derive(Debug)]
pub struct TaskPool<W, H> {
    pending: Vec<(W, H)>,
    finished: VecDeque<(W, H)>,
}

impl<W, H> Default for TaskPool<W, H> {
    fn default() -> Self {
        Self { pending: Vec::new(), finished: VecDeque::new() }
    }
}

impl<W, H> TaskPool<W, H> {
    /// Notes that a task was submitted.
    pub fn add(&mut self, worker: W, handle: H) {
        self.pending.push((worker, handle));
    }

    /// The pending tasks, oldest first.
    pub fn pending(&self) -> &[(W, H)] {
        &self.pending
    }

    /// How many finished tasks wait to be handed out.
    pub fn queued(&self) -> usize {
        self.finished.len()
    }

    /// The handle of the oldest pending task that matches.
    pub fn find_mut(&mut self, mut matches: impl FnMut(&W, &H) -> bool) -> Option<&mut H> {
        let found = self.pending.iter_mut().find(|(worker, handle)| matches(worker, handle));
        found.map(|(_, handle)| handle)
    }

    /// Takes the oldest pending task that matches, bypassing the queue. `None` means
    /// a late answer: the task was dropped or has been answered.
    pub fn take(&mut self, mut matches: impl FnMut(&W, &H) -> bool) -> Option<(W, H)> {
        let place = self.pending.iter().position(|(worker, handle)| matches(worker, handle))?;
        Some(self.pending.remove(place))
    }

    /// Moves every pending task that has finished to the queue, in order.
    pub fn finish(&mut self, mut is_finished: impl FnMut(&W, &H) -> bool) {
        let done = self.pending.extract_if(.., |(worker, handle)| is_finished(worker, handle));
        self.finished.extend(done);
    }

    /// Hands out the oldest finished task.
    pub fn next_finished(&mut self) -> Option<(W, H)> {
        self.finished.pop_front()
    }

    /// Drops the tasks of every worker that does not survive, pending ones first, and
    /// returns them for resubmission. The rest keep their order.
    pub fn reset_workers(&mut self, mut survives: impl FnMut(&W) -> bool) -> Vec<(W, H)> {
        let mut dropped: Vec<_> = self.pending.extract_if(.., |(w, _)| !survives(w)).collect();
        let mut queued = Vec::from(std::mem::take(&mut self.finished));
        dropped.extend(queued.extract_if(.., |(w, _)| !survives(w)));
        self.finished = queued.into();
        dropped
    }
}
