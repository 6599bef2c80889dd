//! How a model worker answers the steps of a shared stream. It follows `_workers/shared_stream.py`
//! and `_workers/taken_rows.py`, for a stream that has no state to load.

use std::collections::{BTreeMap, VecDeque};

use potluck_hub::protocol::{
    Answer, Collation, LaneName, LaneStatus, Mark, StepReport, StreamBatch, StreamStep,
};

use crate::host::Pid;
use crate::memory::{Content, Sample};
use crate::scenario::{Dataset, MILLISECOND, Micros, Script};
use crate::stream::Stream;

/// A worker reads this many rows itself before it may take any.
pub const START_ROWS: u64 = 64;
/// Reading past stops after this long.
const SLICE: Micros = 50 * MILLISECOND;
/// What a step costs that reads nothing.
const OVERHEAD: Micros = 20;

/// What a step has come to.
#[derive(Debug, Default)]
pub struct Stepped {
    pub content: Content,
    pub report: StepReport,
    pub cost: Micros,
    /// How many of the rows that it has read were only read past.
    pub caught_up: u64,
}

#[derive(Debug)]
struct Iteration {
    number: u64,
    stream: Stream,
    /// How far its own stream is.
    position: u64,
    has_ended: bool,
    may_take: bool,
    /// Where each of the latest batches that were taken ends.
    places: VecDeque<u64>,
    /// Whether a batch that was taken has reached past the stream's end.
    has_taken_last: bool,
    asked_rows: u64,
    /// A batch whose rows were written for other jobs in the last step, and its first row.
    uncollated: Option<(u64, Vec<Sample>)>,
}

impl Iteration {
    fn place_before(&self, row: u64) -> u64 {
        let taken = self.places.iter().rfind(|place| **place <= row);
        self.position.max(taken.copied().unwrap_or(0))
    }

    fn is_behind(&self, row: u64) -> bool {
        self.position < self.place_before(row)
    }
}

/// What a [`Mark::note`] says.
struct Note {
    name: LaneName,
    first: u64,
    end: u64,
    is_last: bool,
}

impl Note {
    fn mark(self) -> Mark {
        let Self { name, first, end, is_last } = self;
        let words = [name.worker, name.seeds, name.start, first, end, is_last.into()];
        Mark { is_last, note: words.map(u64::to_le_bytes).concat().into() }
    }

    fn of(note: &[u8]) -> Self {
        let word = |at: usize| u64::from_le_bytes(note.as_chunks().0[at]);
        let name = LaneName { worker: word(0), seeds: word(1), start: word(2) };
        Self { name, first: word(3), end: word(4), is_last: word(5) == 1 }
    }
}

#[derive(Debug)]
pub struct SharedStream<'a> {
    dataset: &'a Dataset,
    script: &'a Script,
    trainer: Pid,
    number: u32,
    iteration: Option<Iteration>,
    is_alone: bool,
    /// The batches that the trainer may not have yet, by their iteration and first row.
    answers: BTreeMap<(u64, u64), Content>,
    stepped: Stepped,
}

impl<'a> SharedStream<'a> {
    pub fn new(dataset: &'a Dataset, script: &'a Script, trainer: Pid, number: u32) -> Self {
        let (iteration, is_alone, answers, stepped) = Default::default();
        Self { dataset, script, trainer, number, iteration, is_alone, answers, stepped }
    }

    /// `offered` is what the task's inputs hold.
    pub fn step(&mut self, step: &StreamStep, offered: Vec<Sample>) -> Stepped {
        let (batch, key) = (step.batch, (step.batch.iteration, step.batch.first));
        self.answers = self.answers.split_off(&(batch.iteration, step.received));
        let answer = match self.answers.get(&key) {
            Some(content) => {
                self.stepped.content = content.clone();
                Some(Answer::Block)
            }
            None => self.work(step, offered),
        };
        let mut stepped = std::mem::take(&mut self.stepped);
        if answer == Some(Answer::Block) {
            self.answers.insert(key, stepped.content.clone());
        }
        if let Some(current) = &mut self.iteration {
            current.asked_rows = current.asked_rows.max(answer.map_or(0, |_| batch.end()));
            stepped.report.status = LaneStatus {
                name: (!self.is_alone).then_some(current.stream.name),
                may_take: current.may_take,
                may_run_ahead: !self.script.keeps_workers(),
                position: current.position,
            };
        }
        stepped.report.answer = answer;
        stepped.cost += OVERHEAD;
        stepped
    }

    fn current(&mut self) -> &mut Iteration {
        self.iteration.as_mut().expect("an iteration has begun")
    }

    fn work(&mut self, step: &StreamStep, offered: Vec<Sample>) -> Option<Answer> {
        let batch = step.batch;
        let is_new = self.iteration.as_ref().is_none_or(|it| it.number != batch.iteration);
        if self.iteration.is_some() && (is_new || batch.rows == 0) && !self.settle() {
            return None;
        }
        if batch.rows == 0 {
            return Some(Answer::Block);
        }
        if is_new {
            self.begin(batch.iteration);
        }
        let current = self.current();
        if let Some((first, samples)) = current.uncollated.take() {
            assert_eq!(first, batch.first, "another batch came between the two steps of one");
            return self.collate(samples);
        }
        if !step.offer.is_empty() {
            return self.take(step, offered);
        }
        let is_past_end = batch.first >= current.stream.len;
        if current.has_ended || (current.has_taken_last && is_past_end) {
            assert!(is_past_end, "an ended stream would have to go back to {batch:?}");
            return Some(Answer::Block);
        }
        if current.is_behind(batch.first) {
            self.catch_up(batch.first);
            return None;
        }
        self.read(batch)
    }

    fn begin(&mut self, number: u64) {
        let earlier = self.iteration.take().inspect(|earlier| assert!(earlier.number < number));
        let earlier = earlier.map(|earlier| (earlier.stream.name, earlier.position));
        self.iteration = Some(Iteration {
            number,
            stream: Stream::new(self.dataset, self.script, self.number, number, earlier),
            position: 0,
            has_ended: false,
            may_take: false,
            places: VecDeque::new(),
            has_taken_last: false,
            asked_rows: 0,
            uncollated: None,
        });
    }

    /// Nothing else reads the worker's own stream, so it reads no row twice.
    fn read_to(&mut self, row: u64) {
        let Iteration { stream, position, .. } = *self.current();
        let rows = position..row.min(stream.len);
        let cost: Micros = rows.clone().map(|row| self.dataset.cost_of(stream.index(row))).sum();
        self.stepped.cost += cost * self.script.slowness;
        self.stepped.report.rows_read += (rows.end - rows.start) as u32;
        self.current().position = rows.end;
    }

    fn goes_alone_at(&mut self, row: u64) -> bool {
        self.is_alone |= self.script.alone_from.is_some_and(|first| first < row);
        self.is_alone
    }

    fn read(&mut self, batch: StreamBatch) -> Option<Answer> {
        let first = self.current().position;
        assert_eq!(first, batch.first, "a stream would have to go back, or to leap");
        self.read_to(batch.end());
        let Iteration { stream, position: end, .. } = *self.current();
        let (samples, is_last) = (stream.samples(first..end), end < batch.end());
        let is_dropped = is_last && self.script.drops_last;
        let kept = if is_dropped { Vec::new() } else { samples.clone() };
        self.current().has_ended = is_last;
        if self.goes_alone_at(end) {
            return self.collate(kept);
        }
        self.current().may_take |= end >= START_ROWS;
        self.stepped.report.mark = Some(Note { name: stream.name, first, end, is_last }.mark());
        self.stepped.content.samples = samples;
        if end > first && (is_dropped || self.script.collation != Collation::Rows) {
            self.current().uncollated = Some((first, kept));
            return None;
        }
        Some(Answer::Block)
    }

    fn collate(&mut self, samples: Vec<Sample>) -> Option<Answer> {
        let has_collate_fn = self.script.collation != Collation::Rows && !samples.is_empty();
        self.stepped.cost += if has_collate_fn { self.dataset.cost } else { 0 };
        let collated = has_collate_fn.then_some((self.trainer, 0));
        self.stepped.content = Content { samples, collated };
        Some(Answer::Block)
    }

    fn take(&mut self, step: &StreamStep, offered: Vec<Sample>) -> Option<Answer> {
        let (batch, current) = (step.batch, self.current());
        assert!(current.may_take, "rows were offered before the start was compared");
        let (mut place, mut is_last) = (current.place_before(batch.first), false);
        assert_eq!(place, batch.first.min(current.stream.len), "it cannot check the offer");
        for note in step.offer.iter().map(|note| Note::of(note)) {
            assert!(note.name == current.stream.name && note.first <= place, "a wrong offer");
            (place, is_last) = (note.end, note.is_last);
        }
        assert_eq!(offered, current.stream.samples(batch.first..batch.end()));
        if self.goes_alone_at(batch.end()) {
            return None;
        }
        let (current, end) = (self.current(), place.min(batch.end()));
        if current.places.back().is_none_or(|known| *known < end) {
            current.places.push_back(end);
        }
        while current.places.get(1).is_some_and(|place| *place <= step.received) {
            current.places.pop_front();
        }
        current.has_taken_last |= is_last && end < batch.end();
        if end <= batch.first || (self.script.drops_last && end < batch.end()) {
            Some(Answer::Block)
        } else if self.script.collation == Collation::Rows {
            Some(Answer::Offer)
        } else {
            self.collate(offered)
        }
    }

    fn catch_up(&mut self, row: u64) {
        let (first, target) = (self.current().position, self.current().place_before(row));
        while self.current().position < target && self.stepped.cost < SLICE {
            let end = (self.current().position + 1).next_multiple_of(self.script.batch_size as u64);
            self.read_to(end.min(target));
        }
        self.stepped.caught_up = self.current().position - first;
    }

    /// Leaves a persistent worker as torch's would be. Returns false if that takes another step.
    fn settle(&mut self) -> bool {
        let (ends_as_supplier, current) = (!self.dataset.remembers, self.current());
        if current.has_taken_last && ends_as_supplier {
            current.position = current.stream.len;
        }
        let (row, is_behind) = (current.asked_rows, current.is_behind(current.asked_rows));
        if is_behind {
            self.catch_up(row);
        }
        !is_behind
    }
}
