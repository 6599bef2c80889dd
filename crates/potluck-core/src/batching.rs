//! Merges small tasks into batches, for one runner.
//!
//! Each key has a queue of batches, of which only the last is open. Queues take turns,
//! and exist only while they hold something. Times are measured from any fixed origin.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How batches are formed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The most rows in a batch.
    pub max_batch_size: u32,
    /// How long a batch's first task waits for other tasks.
    pub batch_timeout: Duration,
    /// The most batches in each queue, counting the open one.
    pub max_enqueued_batches: u32,
    /// The sizes that batches are padded up to. Empty allows every size.
    pub allowed_batch_sizes: Vec<u32>,
    /// Whether a task larger than a batch is cut, or refused.
    pub split: bool,
}

impl Options {
    /// No waiting, padding or splitting, and ten batches to a queue.
    pub fn new(max_batch_size: u32) -> Self {
        Self {
            max_batch_size,
            batch_timeout: Duration::ZERO,
            max_enqueued_batches: 10,
            allowed_batch_sizes: Vec::new(),
            split: false,
        }
    }

    /// Fails with `InvalidArgument`, naming the option that is wrong.
    pub fn check(&self) -> Result<()> {
        let (max, sizes) = (self.max_batch_size, &self.allowed_batch_sizes);
        if max == 0 {
            return Err(Error::invalid("max_batch_size must be positive, not 0"));
        }
        if self.max_enqueued_batches == 0 {
            return Err(Error::invalid("max_enqueued_batches must be positive, not 0"));
        }
        let rising = sizes.first() != Some(&0) && sizes.is_sorted_by(|a, b| a < b);
        if !rising || sizes.last().is_some_and(|last| *last != max) {
            return Err(Error::invalid(format!(
                "allowed_batch_sizes must be positive, rise, and end at max_batch_size={max}, \
                 unlike {sizes:?}"
            )));
        }
        Ok(())
    }

    /// The rows that an empty queue has room for.
    pub fn queue_size(&self) -> u64 {
        u64::from(self.max_batch_size) * u64::from(self.max_enqueued_batches)
    }

    /// The most rows that one task may have.
    pub fn max_task_size(&self) -> u64 {
        if self.split { self.queue_size() } else { self.max_batch_size.into() }
    }

    /// The size that a batch of `rows` is padded to.
    pub fn padded(&self, rows: u32) -> u32 {
        self.allowed_batch_sizes.iter().copied().find(|size| *size >= rows).unwrap_or(rows)
    }
}

/// Some rows of one task. A task's pieces run in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece<T> {
    /// The task, as it was scheduled.
    pub task: T,
    /// Which of the task's rows these are.
    pub rows: Range<u32>,
    /// Whether the task is complete once this piece has run.
    pub is_last: bool,
}

/// Pieces that run together. It says how their rows are joined and padded, and how the results
/// are split again.
#[derive(Debug)]
pub struct PaddedBatch<T> {
    pieces: Vec<Piece<T>>,
    real_rows: u32,
    rows: u32,
}

impl<T> PaddedBatch<T> {
    /// The pieces are those of one [`BatchScheduler::next_batch`], or some of them.
    pub fn new(pieces: Vec<Piece<T>>, options: &Options) -> Self {
        let real_rows = pieces.iter().map(|piece| piece.rows.end - piece.rows.start).sum();
        Self { pieces, real_rows, rows: options.padded(real_rows) }
    }

    /// How many rows the batch has, with its padding.
    pub fn rows(&self) -> u32 {
        self.rows
    }

    /// How many of its rows are not padding.
    pub fn real_rows(&self) -> u32 {
        self.real_rows
    }

    /// The rows of tasks that make the batch when they are joined in this order. The padding comes
    /// last, and repeats the first row.
    pub fn inputs(&self) -> impl Iterator<Item = (&T, Range<u32>)> {
        let first_row = self.pieces.first().map(|it| (&it.task, it.rows.start..it.rows.start + 1));
        let padding = std::iter::repeat_n(first_row, (self.rows - self.real_rows) as usize);
        self.pieces.iter().map(|piece| (&piece.task, piece.rows.clone())).chain(padding.flatten())
    }

    /// Each piece, with the rows of the batch's result that belong to it.
    pub fn outputs(&self) -> impl Iterator<Item = (&Piece<T>, Range<u32>)> {
        self.pieces.iter().scan(0, |end, piece| {
            let start = *end;
            *end += piece.rows.end - piece.rows.start;
            Some((piece, start..*end))
        })
    }

    /// The pieces that it was made of.
    pub fn into_pieces(self) -> Vec<Piece<T>> {
        self.pieces
    }
}

#[derive(Debug)]
struct Batch<T> {
    pieces: Vec<Piece<T>>,
    rows: u32,
    due: Duration,
}

/// Queues tasks `T` by key `K`. Only tasks with equal keys meet in a batch.
#[derive(Debug)]
pub struct BatchScheduler<K, T> {
    options: Options,
    /// The queues, in the order of their turns.
    queues: VecDeque<(K, VecDeque<Batch<T>>)>,
    closed: bool,
}

impl<K: PartialEq, T: Clone> BatchScheduler<K, T> {
    /// Fails if the options do not pass their [`check`](Options::check).
    pub fn new(options: Options) -> Result<Self> {
        options.check()?;
        Ok(Self { options, queues: VecDeque::new(), closed: false })
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Queues a task of `size` rows, or fails and changes nothing.
    pub fn schedule(&mut self, key: K, task: &T, size: u32, now: Duration) -> Result<()> {
        let place = self.queues.iter().position(|(other, _)| *other == key);
        self.admit(place.map_or(&VecDeque::new(), |place| &self.queues[place].1), size)?;
        let place = place.unwrap_or_else(|| {
            self.queues.push_back((key, VecDeque::new()));
            self.queues.len() - 1
        });
        let (queue, max) = (&mut self.queues[place].1, self.options.max_batch_size);
        let least_room = if size > max { 1 } else { size };
        let due = now.saturating_add(self.options.batch_timeout);
        let mut start = 0;
        while start < size {
            match queue.back_mut() {
                Some(open) if max - open.rows >= least_room => {
                    let end = start + (size - start).min(max - open.rows);
                    let (task, is_last) = (task.clone(), end == size);
                    open.pieces.push(Piece { task, rows: start..end, is_last });
                    open.rows += end - start;
                    start = end;
                }
                _ => queue.push_back(Batch { pieces: Vec::new(), rows: 0, due }),
            }
        }
        Ok(())
    }

    fn admit(&self, queue: &VecDeque<Batch<T>>, size: u32) -> Result<()> {
        let (limit, room) = (self.options.max_task_size(), self.room(queue));
        if self.closed {
            Err(Error::cancelled("the scheduler is closed"))
        } else if size == 0 || u64::from(size) > limit {
            Err(Error::invalid(format!("a task must have 1 to {limit} rows, not {size}")))
        } else if u64::from(size) > room {
            Err(Error::unavailable(format!("the queue has room for {room} rows, not {size}")))
        } else {
            Ok(())
        }
    }

    fn room(&self, queue: &VecDeque<Batch<T>>) -> u64 {
        let closed = queue.len().saturating_sub(1) as u64 * u64::from(self.options.max_batch_size);
        self.options.queue_size() - closed - queue.back().map_or(0, |open| open.rows.into())
    }

    /// The rows that the fullest queue still has room for.
    pub fn capacity(&self) -> u64 {
        let rooms = self.queues.iter().map(|(_, queue)| self.room(queue));
        rooms.min().unwrap_or(self.options.queue_size())
    }

    /// How many tasks have rows that still wait.
    pub fn num_enqueued(&self) -> usize {
        self.batches().flat_map(|batch| &batch.pieces).filter(|piece| piece.is_last).count()
    }

    /// How many rows wait, in all queues.
    pub fn rows_enqueued(&self) -> u64 {
        self.batches().map(|batch| u64::from(batch.rows)).sum()
    }

    fn batches(&self) -> impl Iterator<Item = &Batch<T>> {
        self.queues.iter().flat_map(|(_, queue)| queue)
    }

    /// From when on [`next_batch`](Self::next_batch) gives something, if anything is queued.
    pub fn due(&self) -> Option<Duration> {
        self.queues.iter().map(|(_, queue)| self.queue_due(queue)).min()
    }

    fn queue_due(&self, queue: &VecDeque<Batch<T>>) -> Duration {
        let waits = !self.closed && queue.len() == 1 && queue[0].rows < self.options.max_batch_size;
        if waits { queue[0].due } else { Duration::ZERO }
    }

    /// The next batch for a free runner. One that knows that no more tasks can come
    /// passes `Duration::MAX`.
    pub fn next_batch(&mut self, now: Duration) -> Option<Vec<Piece<T>>> {
        let place = self.queues.iter().position(|(_, queue)| self.queue_due(queue) <= now)?;
        let (key, mut queue) = self.queues.remove(place)?;
        let batch = queue.pop_front()?;
        if !queue.is_empty() {
            self.queues.push_back((key, queue));
        }
        Some(batch.pieces)
    }

    /// Refuses new tasks, and makes all queued ones due.
    pub fn close(&mut self) {
        self.closed = true;
    }
}
