//! A model worker. It does its tasks in order, one sample at a time.

use std::collections::{BTreeMap, VecDeque};

use potluck_hub::PeerId;
use potluck_hub::protocol::{
    Cause, Key, Notes, Outcome, Progress, StepReport, Task, TaskKind, TaskTime, ToHub, ToWorker,
    Verdict,
};
use potluck_shm::Region;
use rand::RngExt;
use serde_bytes::ByteBuf;

use crate::host::{Event, Host, Pid};
use crate::memory::{Content, Purpose, Sample};
use crate::scenario::Micros;
use crate::stream_worker::SharedStream;

/// The exception of a sample names it.
pub fn exception(index: u32) -> ByteBuf {
    ByteBuf::from(index.to_le_bytes())
}

#[derive(Debug, Default)]
struct Effect {
    row: u32,
    content: Content,
    failure: Option<Cause>,
    report: Option<Box<StepReport>>,
    spent: Micros,
    awaits_room: bool,
}

#[derive(Debug)]
pub struct Worker<'a> {
    pid: Pid,
    trainer: Pid,
    /// The connection in use, and the newest that its trainer has sent.
    peer: Option<PeerId>,
    newest: Option<PeerId>,
    progress: BTreeMap<PeerId, Region>,
    tasks: VecDeque<Task>,
    /// What the first task has come to, once it is begun.
    current: Option<Effect>,
    stream: SharedStream<'a>,
}

impl<'a> Worker<'a> {
    pub fn new(pid: Pid, trainer: Pid, host: &Host<'a>) -> Self {
        let (scenario, number) = (host.scenario, host.processes[pid].number);
        let stream =
            SharedStream::new(&scenario.dataset, &scenario.trainers[trainer - 1], trainer, number);
        let (progress, tasks) = (BTreeMap::new(), VecDeque::new());
        Self { pid, trainer, peer: None, newest: None, progress, tasks, current: None, stream }
    }

    pub fn handle(&mut self, event: Event, host: &mut Host) {
        match event {
            Event::Introduced(peer) => {
                self.newest = self.newest.max(Some(peer));
                self.current.take_if(|effect| effect.awaits_room && self.newest != self.peer);
            }
            Event::ToWorker(peer, ToWorker::Welcome(region)) => {
                self.progress.insert(peer, region);
            }
            Event::ToWorker(peer, message) if Some(peer) == self.peer => self.hear(message, host),
            Event::Worked => self.work(host),
            _ => {}
        }
        if self.current.is_some() {
            return;
        }
        if self.newest != self.peer {
            self.switch(host);
        }
        if let (Some(peer), Some(task)) = (self.peer, self.tasks.front()) {
            host.memory(peer).note(self.progress[&peer], Progress::new(task.id, None));
            self.current = Some(Effect::default());
            self.work(host);
        }
    }

    fn switch(&mut self, host: &mut Host) {
        self.peer.inspect(|old| host.close(*old));
        self.tasks.clear();
        self.peer = self.newest;
        let peer = self.peer.expect("it was introduced");
        host.send(peer, ToHub::Ready((0..host.scenario.cpus).collect()));
    }

    fn hear(&mut self, message: ToWorker, host: &mut Host) {
        match message {
            ToWorker::Task(task) => self.tasks.push_back(task),
            ToWorker::Enlarged(region) if self.current.is_some() => {
                self.tasks[0].region = region;
                self.finish(host);
            }
            ToWorker::Welcome(_) | ToWorker::Enlarged(_) => {}
            ToWorker::Refused(error) => panic!("{error}"),
        }
    }

    /// Takes up the next sample of the current task, or finishes the task.
    fn work(&mut self, host: &mut Host) {
        let (Some(peer), Some(effect)) = (self.peer, &mut self.current) else { return };
        let (task, dataset, row) = (&self.tasks[0], &host.scenario.dataset, effect.row);
        let raises = |seed: u64| dataset.flaky && seed.is_multiple_of(11);
        let differs_from = host.scenario.trainers[self.trainer - 1].differs_from;
        let differs = differs_from.is_some_and(|time| time <= host.now);
        let quirk = |seed: u64| if differs && seed.is_multiple_of(10) { self.trainer } else { 0 };
        let is_broken = host.processes[self.trainer].is_broken;
        effect.row += 1;
        let cost = match &task.kind {
            TaskKind::Fetch { items, one_by_one, .. } if (row as usize) < items.len() => {
                let item = &items[row as usize];
                let Key::Index(index) = item.key else { panic!("nobody asked for {item:?}") };
                let index = index as u32;
                if !task.deadly.contains(&row) {
                    host.processes[self.pid].in_hand = Some(index);
                    let known = (!dataset.batched || *one_by_one).then_some(row);
                    host.memory(peer).note(self.progress[&peer], Progress::new(task.id, known));
                    if dataset.deadly.contains(&index) {
                        return host.kill(self.pid);
                    }
                }
                if task.deadly.contains(&row) || dataset.failing.contains(&index) || is_broken {
                    match effect.failure.get_or_insert(Cause::Samples(Vec::new())) {
                        Cause::Samples(failed) => failed.push((row, exception(index))),
                        _ => unreachable!("a task fails as a whole only at its end"),
                    }
                } else {
                    effect.content.samples.push(Sample {
                        index,
                        seed: item.seed,
                        quirk: quirk(item.seed),
                    });
                    host.prepared += 1;
                }
                dataset.cost_of(index)
            }
            TaskKind::Endless { rows, .. } if row < *rows => {
                effect.content.samples.push(Sample { index: 0, seed: host.rng.random(), quirk: 0 });
                host.prepared += 1;
                dataset.cost
            }
            TaskKind::StreamStep(_) if row == 0 && is_broken => {
                effect.failure = Some(Cause::Task(ByteBuf::new()));
                return self.finish(host);
            }
            TaskKind::StreamStep(step) if row == 0 => {
                let stepped =
                    self.stream.step(step, host.memory(peer).gather(&task.inputs).samples);
                host.prepared += u64::from(stepped.report.rows_read);
                host.caught_up += stepped.caught_up;
                host.processes[self.pid].is_stepping = true;
                (effect.content, effect.spent) = (stepped.content, stepped.cost);
                effect.report = Some(Box::new(stepped.report));
                let time = host.time_for(stepped.cost);
                return host.post(time, self.pid, Event::Worked);
            }
            TaskKind::StreamStep(_) => {
                host.processes[self.pid].is_stepping = false;
                return self.finish(host);
            }
            TaskKind::Collate { .. } if row == 0 => dataset.cost,
            TaskKind::Check(origin) if (row as usize) < origin.items.len() => {
                host.memory(peer).note(self.progress[&peer], Progress::new(task.id, Some(row)));
                host.checked += 1;
                dataset.cost
            }
            TaskKind::Check(_) => {
                let theirs = host.memory(peer).gather(&task.inputs).samples;
                if is_broken {
                    effect.failure = Some(Cause::Task(ByteBuf::new()));
                } else if theirs.iter().any(|sample| sample.quirk != quirk(sample.seed)) {
                    let verdict = Verdict { difference: String::new(), repeats: true };
                    effect.failure = Some(Cause::Differs(verdict));
                }
                return self.finish(host);
            }
            kind => {
                let collate_seed = match kind {
                    TaskKind::Fetch { collate_seed, .. } => *collate_seed,
                    TaskKind::Collate { seed } => {
                        effect.content = host.memory(peer).gather(&task.inputs);
                        Some(*seed)
                    }
                    _ => None,
                };
                let is_stream = matches!(kind, TaskKind::Endless { .. });
                if collate_seed.is_some_and(raises) || is_stream && raises(host.rng.random()) {
                    effect.failure.get_or_insert(Cause::Task(ByteBuf::new()));
                }
                if effect.failure.is_some() && (is_stream || collate_seed.is_some()) {
                    effect.content.samples.clear();
                }
                effect.content.collated = collate_seed.map(|seed| (self.trainer, seed));
                return self.finish(host);
            }
        };
        effect.spent += cost;
        host.post(cost, self.pid, Event::Worked);
    }

    fn finish(&mut self, host: &mut Host) {
        let (Some(peer), Some(mut effect)) = (self.peer, self.current.take()) else { return };
        let (id, region) = (self.tasks[0].id, self.tasks[0].region);
        let samples = &effect.content.samples;
        let bytes = samples.iter().map(|sample| host.scenario.dataset.bytes_of(sample.index)).sum();
        host.memory(peer).let_go(peer, Purpose::Output(id));
        if bytes > region.len {
            effect.awaits_room = true;
            // A hub that has been replaced will never answer.
            self.current = (self.newest == self.peer).then_some(effect);
            return host.send(peer, ToHub::Enlarge(bytes));
        }
        let most = if effect.content.collated.is_some() { 1 } else { usize::MAX };
        let rows = samples.len().min(most) as u32;
        let memory = host.memory(peer);
        if rows > 0 {
            memory.write(Region { len: bytes, ..region }, effect.content);
        }
        memory.let_go(peer, Purpose::Enlarged);
        memory.let_go(peer, Purpose::Input(id));
        host.processes[self.pid].in_hand = None;
        self.tasks.pop_front();
        let effort = TaskTime { cpu: effect.spent as f32 / 1e6, blocked: 0.0 };
        let notes = Notes { step: effect.report, ..Notes::default() };
        let outcome = Outcome { bytes, rows, failure: effect.failure, notes };
        host.send(peer, ToHub::Done(id, outcome, effort));
    }
}
