//! A worker's end of the protocol.
//!
//! A worker never looks for a hub. Its trainer sends it a socket to each new one.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Link, Process, wait_for};
use potluck_shm::block::Layout;
use potluck_shm::{Arena, BufferPool, Doing, Piece, Uninherited, View, gather};
use rustix::event::{PollFd, PollFlags};
use rustix::time::{ClockId, clock_gettime};
use serde_bytes::ByteBuf;

use crate::protocol::{Cause, Notes, Outcome, Progress, Task, TaskTime, ToHub, ToWorker, VERSION};

/// Only tiny tasks come in a long line, and waking the hub would cost more than one of them.
const ANSWERS_AT_ONCE: usize = 16;

/// Kills this process when process `pid` ends, whatever its other threads are stuck in.
///
/// `PR_SET_PDEATHSIG` would fire when the *thread* that forked it ends.
pub fn die_with(pid: u32) -> Result<()> {
    let (trainer, own) = (Process::open(pid)?, Process::current()?);
    let watch = move || {
        while !trainer.wait(None) {}
        own.kill();
    };
    std::thread::Builder::new()
        .name("potluck-watch".into())
        .spawn(watch)
        .doing("start a thread")?;
    Ok(())
}

#[derive(Debug)]
pub enum Wake {
    Task(Task),
    /// The wait ran out, or a signal came.
    Idle,
    /// The trainer has no more use for this worker.
    Dismissed,
}

#[derive(Debug)]
struct HubConnection {
    link: Link,
    /// The arena and the worker's progress word, once the hub has sent them.
    memory: Option<(Arena, View)>,
    /// The first is the current one.
    tasks: VecDeque<Task>,
    outcome: (u64, u32),
    /// How many of the worker's `kept_files` this hub has been told.
    told_files: usize,
}

#[derive(Debug)]
pub struct Worker {
    trainer: Link,
    hub: Option<HubConnection>,
    buffers: BufferPool,
    stopwatch: Stopwatch,
    /// All the [`Notes::kept_files`] of its life, since a new hub must hear them again.
    kept_files: Vec<ByteBuf>,
}

fn hub_lost() -> Error {
    Error::unavailable("the hub is gone")
}

impl Worker {
    pub fn new(trainer: Uninherited) -> Result<Self> {
        let buffers = BufferPool::default();
        Ok(Self {
            trainer: Link::new(trainer, VERSION)?,
            hub: None,
            buffers,
            stopwatch: Stopwatch::new(),
            kept_files: Vec::new(),
        })
    }

    /// Waits for a task. It stays the current one until [`finish`](Self::finish).
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Wake> {
        loop {
            if let Some(HubConnection { memory: Some((_, progress)), tasks, outcome, .. }) =
                &mut self.hub
                && let Some(task) = tasks.front()
            {
                progress.write(0, &Progress::new(task.id, None).0.to_le_bytes())?;
                *outcome = (0, 0);
                self.stopwatch.lap();
                return Ok(Wake::Task(task.clone()));
            }
            let mut fds = vec![PollFd::new(&self.trainer, PollFlags::IN)];
            fds.extend(self.hub.iter().map(|hub| PollFd::new(&hub.link, hub.link.interest())));
            wait_for(&mut fds, timeout)?;
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            if ready[0] {
                match self.hear_trainer() {
                    Err(error) if error.kind == ErrorKind::Unavailable => {
                        return Ok(Wake::Dismissed);
                    }
                    heard => heard?,
                }
            } else if !ready.contains(&true) {
                return Ok(Wake::Idle);
            }
            self.with_hub(|hub| {
                hub.link.flush()?;
                hub.link.fill()?;
                while let Some(message) = hub.link.pop()? {
                    hub.hear(message)?;
                }
                Ok(())
            })?;
        }
    }

    fn hear_trainer(&mut self) -> Result<()> {
        self.trainer.fill()?;
        while let Some(()) = self.trainer.pop()? {
            let mut link = Link::new(self.trainer.descriptor()?, VERSION)?;
            let allowed = rustix::thread::sched_getaffinity(None).doing("list its CPUs")?;
            let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
            link.queue(&ToHub::Ready(cpus.map(|cpu| cpu as u16).collect()))?;
            let (tasks, outcome) = (VecDeque::new(), (0, 0));
            self.hub = Some(HubConnection { link, memory: None, tasks, outcome, told_files: 0 });
        }
        Ok(())
    }

    /// Losing the hub is no error: the task is void, and the trainer will find another hub.
    fn with_hub<T>(
        &mut self,
        act: impl FnOnce(&mut HubConnection) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.hub.as_mut().ok_or_else(hub_lost).and_then(act) {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.hub = None;
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// The word in which to note the row in hand. See [`Progress`].
    pub fn progress(&self) -> Option<View> {
        Some(self.hub.as_ref()?.memory.as_ref()?.1.clone())
    }

    /// Copies the current task's inputs, so that `collate_fn` may change them.
    pub fn gather(&mut self) -> Result<Option<Vec<Piece>>> {
        let buffers = self.buffers.clone();
        let pieces = self.with_hub(|hub| {
            let parts = hub.current()?.inputs.clone();
            gather(hub.arena()?, &parts, &buffers)
        })?;
        buffers
            .keep_at_least(2 * pieces.iter().flatten().map(|it| it.columns.len()).sum::<usize>());
        Ok(pieces)
    }

    /// Writes a block's header, and returns its region for the caller to fill.
    pub fn reserve(&mut self, layout: &Layout) -> Result<Option<View>> {
        let bytes = layout.size() as u64;
        self.with_hub(|hub| {
            if hub.current()?.region.len < bytes {
                hub.link.queue(&ToHub::Enlarge(bytes))?;
            }
            while hub.current()?.region.len < bytes {
                if let Some(message) = hub.link.receive(None)? {
                    hub.hear(message)?;
                }
            }
            while let Some(message) = hub.link.pop()? {
                hub.hear(message)?;
            }
            let region = potluck_shm::Region { len: bytes, ..hub.current()?.region };
            let view = hub.arena()?.view(region)?;
            view.prepare_for_writing();
            layout.write(&view)?;
            hub.outcome = (bytes, layout.header().rows);
            Ok(view)
        })
    }

    pub fn finish(&mut self, failure: Option<Cause>, mut notes: Notes) -> Result<()> {
        let effort = self.stopwatch.lap();
        self.kept_files.append(&mut notes.kept_files);
        if let Some(hub) = &mut self.hub {
            let told = std::mem::replace(&mut hub.told_files, self.kept_files.len());
            notes.kept_files = self.kept_files[told..].to_vec();
        }
        let finished = self.with_hub(|hub| {
            let (task, (bytes, rows)) = (hub.tasks.pop_front().ok_or_else(hub_lost)?, hub.outcome);
            hub.link.queue(&ToHub::Done(
                task.id,
                Outcome { bytes, rows, failure, notes },
                effort,
            ))?;
            if hub.tasks.len() > 1 && !hub.tasks.len().is_multiple_of(ANSWERS_AT_ONCE) {
                return Ok(());
            }
            hub.link.flush()?;
            while hub.link.backlog() > 0 {
                wait_for(&mut [PollFd::new(&hub.link, PollFlags::OUT)], None)?;
                hub.link.flush()?;
            }
            Ok(())
        });
        finished.map(drop)
    }
}

impl HubConnection {
    fn arena(&mut self) -> Result<&mut Arena> {
        self.memory.as_mut().map(|(arena, _)| arena).ok_or_else(hub_lost)
    }

    fn current(&mut self) -> Result<&mut Task> {
        self.tasks.front_mut().ok_or_else(hub_lost)
    }

    fn hear(&mut self, message: ToWorker) -> Result<()> {
        match message {
            ToWorker::Welcome(progress) => {
                let mut arena = Arena::attach(self.link.descriptor()?)?;
                let progress = arena.view(progress)?;
                self.memory = Some((arena, progress));
            }
            ToWorker::Task(task) => self.tasks.push_back(task),
            ToWorker::Enlarged(region) => self.current()?.region = region,
            ToWorker::Refused(error) => return Err(error),
        }
        Ok(())
    }
}

/// Splits this thread's time into running, waiting for a CPU, and the rest: blocked.
#[derive(Debug)]
struct Stopwatch {
    schedstat: Option<File>,
    last: (Instant, Duration, Duration),
}

impl Stopwatch {
    fn new() -> Self {
        let schedstat = File::open("/proc/thread-self/schedstat").ok();
        Self { schedstat, last: (Instant::now(), Duration::ZERO, Duration::ZERO) }
    }

    /// On a kernel that does not count it, waiting passes for blocked, which only keeps
    /// more workers busy.
    fn queued(&self) -> Option<Duration> {
        let mut text = [0; 64];
        let len = self.schedstat.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
    }

    fn lap(&mut self) -> TaskTime {
        let cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let now = (Instant::now(), cpu, self.queued().unwrap_or_default());
        let then = std::mem::replace(&mut self.last, now);
        let (cpu, queued) = (now.1.saturating_sub(then.1), now.2.saturating_sub(then.2));
        let blocked = (now.0 - then.0).saturating_sub(cpu + queued);
        TaskTime { cpu: cpu.as_secs_f32(), blocked: blocked.as_secs_f32() }
    }
}
