//! The caller's side. It keeps each call until it is answered, and sends it again if a queue was
//! full or the model's process died.

mod keep_alive;
mod model;
mod session;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_shm::{Allocation, Allocator, BufferPool, OwnedArena, Piece};

use crate::protocol::{CallId, Failure, Reply, Request};
use crate::rows::{Block, Rows};
pub use keep_alive::KeepAlive;
pub use model::{Model, address, status, statuses};
use session::Session;

/// How many processes may die while loading, or while running one call alone, before
/// that counts as the cause.
const MAX_DEATHS: u32 = 3;
/// How many processes in a row may end before they have greeted a client that did not start them.
/// Such a process may well have loaded the model, and been killed by another client's input.
const MAX_MISSED: u32 = 50;
const EXIT_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

struct Call {
    input: Allocation,
    rows: u32,
    alone: bool,
    running_alone: bool,
    deaths: u32,
    /// When the call was first sent to the model's current process. The time for retries counts
    /// from then, so loading the model does not use it up.
    first_attempt: Option<Instant>,
}

/// One thread's connection to a model. [`submit`](Self::submit) calls, then
/// [`advance`](Self::advance) until [`take`](Self::take) has given each one's outcome.
pub struct Client {
    model: Arc<Model>,
    one_at_a_time: bool,
    inputs: OwnedArena,
    buffers: BufferPool,
    session: Option<Session>,
    failed_starts: u32,
    missed: u32,
    calls: BTreeMap<CallId, Call>,
    next_call: CallId,
    /// The calls that the model's process does not have, and when to send each.
    unsent: VecDeque<(Instant, CallId)>,
    finished: VecDeque<(CallId, Result<Piece, Failure>)>,
}

impl Client {
    /// With `one_at_a_time` the client promises to have only one call in flight. The server then
    /// does not hold a batch back to wait for another call from it.
    pub fn new(model: Arc<Model>, one_at_a_time: bool) -> Result<Self> {
        Ok(Self {
            model,
            one_at_a_time,
            inputs: OwnedArena::new(Allocator::default())?,
            buffers: BufferPool::default(),
            session: None,
            failed_starts: 0,
            missed: 0,
            calls: BTreeMap::new(),
            next_call: 0,
            unsent: VecDeque::new(),
            finished: VecDeque::new(),
        })
    }

    /// Copies the rows into shared memory. With `alone` they share no batch with others.
    pub fn submit(&mut self, rows: Rows<'_>, alone: bool) -> Result<CallId> {
        let (input, block) = Block::create(&self.inputs, rows.header(rows.count)?)?;
        block.write(0..rows.count, rows, 0)?;
        let id = self.next_call;
        self.next_call += 1;
        let call = Call {
            input,
            rows: rows.count,
            alone,
            running_alone: false,
            deaths: 0,
            first_attempt: None,
        };
        self.calls.insert(id, call);
        self.unsent.push_front((Instant::now(), id));
        Ok(id)
    }

    pub fn take(&mut self) -> Option<(CallId, Result<Piece, Failure>)> {
        self.finished.pop_front()
    }

    /// For an event loop: advance when this is readable, and after [`Self::idle_time`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.session.as_ref().map(|session| session.link.as_fd())
    }

    /// How long there is nothing to do, unless the model's process speaks.
    pub fn idle_time(&self) -> Duration {
        match (&self.session, self.unsent.front()) {
            (Some(session), _) if session.link.backlog() > 0 => Duration::from_millis(1),
            (Some(session), Some((due, _))) if session.loaded => {
                due.saturating_duration_since(Instant::now()).min(LONGEST_WAIT)
            }
            (Some(_), _) => LONGEST_WAIT,
            (None, _) => Duration::ZERO,
        }
    }

    /// Connects, sends and receives. With `wait`, it may block for a fraction of a second.
    pub fn advance(&mut self, wait: bool) {
        if self.calls.is_empty() {
            return;
        }
        match self.exchange(wait) {
            Ok(()) => {}
            Err(Failure::Potluck(error)) if error.kind == ErrorKind::Unavailable => {
                self.recover(&error)
            }
            Err(failure) => self.fail_all(&failure),
        }
    }

    fn exchange(&mut self, wait: bool) -> Result<(), Failure> {
        if self.session.is_none() {
            self.session = Some(Session::open(&self.model, &self.inputs, self.one_at_a_time)?);
        }
        self.send_due()?;
        let timeout = if wait { self.idle_time() } else { Duration::ZERO };
        self.session().exchange(timeout)?;
        let model = self.model.clone();
        while let Some(reply) = self.session().pop(&model)? {
            self.handle(reply)?;
        }
        Ok(())
    }

    fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("`exchange` opens the session first")
    }

    fn send_due(&mut self) -> Result<()> {
        let Some(session) = self.session.as_mut().filter(|session| session.loaded) else {
            return Ok(());
        };
        let now = Instant::now();
        let due = self.unsent.iter().take_while(|(due, _)| *due <= now).count();
        let mut ids = Vec::from_iter(self.unsent.drain(..due).map(|(_, id)| id));
        ids.sort_unstable();
        for id in ids {
            if let Some(call) = self.calls.get_mut(&id) {
                call.first_attempt.get_or_insert(now);
                session.link.queue(&Request::Call {
                    id,
                    block: call.input.region,
                    alone: call.alone,
                })?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, reply: Reply) -> Result<(), Failure> {
        match reply {
            Reply::LoadFailed(failure) => return Err(failure),
            Reply::RunningAlone(id) => {
                for (other, call) in &mut self.calls {
                    call.running_alone = Some(*other) == id;
                }
            }
            Reply::Refused(id, error) => self.retry(id, error),
            Reply::Answer(id, answer) => {
                if let (Some(call), Some(session)) = (self.calls.get(&id), &mut self.session) {
                    let collect = |block| Ok(session.collect(block, call.rows, &self.buffers)?);
                    let outcome = answer.and_then(collect);
                    self.settle(id, outcome);
                }
            }
            _ => return Err(potluck_link::out_of_turn().into()),
        }
        Ok(())
    }

    fn retry(&mut self, id: CallId, error: Error) {
        let Some(began) = self.calls.get(&id).and_then(|call| call.first_attempt) else { return };
        let Model { name, retrier, .. } = &*self.model;
        if let Some(pause) = retrier.pause(error.kind, began.elapsed()) {
            return self.unsent.push_back((Instant::now() + pause, id));
        }
        let advice = match error.kind {
            ErrorKind::Unavailable => format!(", even after retry_time={:?}", retrier.max_time),
            _ => String::new(),
        };
        let message = format!("model {name:?} refused a call: {error}{advice}");
        self.settle(id, Err(Error::new(error.kind, message).into()));
    }

    /// After the model's process was lost, prepares to send the calls to a new one. A call fails
    /// instead if it has killed too many processes, and all fail if loading has.
    fn recover(&mut self, cause: &Error) {
        let lost = self.session.take();
        tracing::warn!(model = self.model.name, cause = ?cause.message, "lost the model's process");
        // A process that is dying may still have its socket, and would count as a failed start.
        lost.iter().for_each(|session| _ = session.wait_for_exit(EXIT_WAIT));
        match lost {
            Some(session) if session.loaded => (self.failed_starts, self.missed) = (0, 0),
            Some(session) if session.saw_it_start() => self.failed_starts += 1,
            _ => self.missed += 1,
        }
        let model = self.model.clone();
        let died = |doing: &str| {
            Failure::from(Error::internal(format!(
                "the process of model {:?} died {MAX_DEATHS} times while {doing} ({cause}). It may \
                 be out of memory; set POTLUCK_MODEL_LOG to a file to see its output",
                model.name
            )))
        };
        if self.failed_starts == MAX_DEATHS || self.missed == MAX_MISSED {
            return self.fail_all(&died("loading"));
        }
        self.unsent.clear();
        let mut culprit = None;
        for (id, call) in &mut self.calls {
            call.alone |= call.first_attempt.take().is_some();
            call.deaths += u32::from(std::mem::take(&mut call.running_alone));
            if call.deaths == MAX_DEATHS {
                culprit = Some(*id);
            }
            self.unsent.push_back((Instant::now(), *id));
        }
        if let Some(id) = culprit {
            self.settle(id, Err(died("it ran this input alone")));
        }
    }

    fn fail_all(&mut self, failure: &Failure) {
        (self.session, self.failed_starts, self.missed) = (None, 0, 0);
        self.unsent.clear();
        while let Some((&id, _)) = self.calls.first_key_value() {
            self.settle(id, Err(failure.clone()));
        }
    }

    fn settle(&mut self, id: CallId, outcome: Result<Piece, Failure>) {
        if self.calls.remove(&id).is_some() {
            self.finished.push_back((id, outcome));
        }
    }
}
