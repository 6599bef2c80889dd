//! A trainer's end of the protocol, as the training loop sees it.
//!
//! Calls here never block on the hub. A [`Receiver`](super::receiver::Receiver) thread copies
//! batches as they become ready, and replaces the hub when it must.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use potluck_core::window::Cursor;
use potluck_core::{ErrorKind, Result};
use potluck_link::{Link, Process, Wakeup, wait_for};
use potluck_shm::{BufferPool, Doing, Uninherited};

use super::attachment::HubAddress;
use super::loop_stats::LoopStats;
use super::receiver::Receiver;
use super::state::{Event, Lent, Shared, State};
use crate::protocol::{
    BatchId, Item, Loan, PassSeed, PassSettings, PendingTask, Request, ToHub, VERSION,
};

#[derive(Debug)]
pub struct Session {
    shared: Arc<Shared>,
    receiver: Mutex<Option<JoinHandle<()>>>,
}

impl Session {
    /// Joins in the background. `cursor` is what an earlier session of this process reached.
    pub fn open(address: HubAddress, cursor: Option<(u64, Cursor)>) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::new(State { cursor, ..State::default() }),
            buffers: BufferPool::default(),
            trainer_wakeup: Wakeup::new()?,
            receiver_wakeup: Wakeup::new()?,
        });
        let receiver = Receiver::new(shared.clone(), address);
        let thread = std::thread::Builder::new().name("potluck-receiver".into());
        let receiver = thread.spawn(move || receiver.run()).doing("start a thread")?;
        Ok(Self { shared, receiver: Mutex::new(Some(receiver)) })
    }

    /// Changes the state, and sends what that queued.
    fn act<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.shared.lock();
        let outcome = change(&mut state);
        self.send(&mut state);
        outcome
    }

    fn send(&self, state: &mut State) {
        state.has_requests = false;
        if state.link.as_mut().is_some_and(|link| link.flush().is_err() || link.backlog() > 0) {
            self.shared.receiver_wakeup.notify();
        }
    }

    /// Lends the worker at the other end of `control` to this and every later hub.
    pub fn lend(&self, loan: Loan, control: Uninherited) -> Result<()> {
        let control = Link::new(control, VERSION)?;
        let process = Process::open(loan.pid);
        self.shared.receiver_wakeup.notify();
        self.act(|state| match process {
            Ok(process) => {
                state.requests.is_resting = false;
                state.workers.insert(loan.number, Lent { loan, control, process: process.into() });
                state.introduce(loan.number)
            }
            Err(error) if error.kind == ErrorKind::Unavailable => {
                state.notices.push_back(Event::WorkerDied(loan.number));
                Ok(())
            }
            Err(error) => Err(error),
        })
    }

    /// Tells the training loop of a dead worker that had no process of its own on this host.
    pub fn report_death(&self, number: u32) {
        let mut state = self.shared.lock();
        state.workers.remove(&number);
        state.notices.push_back(Event::WorkerDied(number));
        self.shared.trainer_wakeup.notify();
    }

    /// Keeps the hub informed of what is written in `loop_stats`.
    pub fn report_from(&self, loop_stats: Arc<LoopStats>) {
        self.shared.lock().reporter.loop_stats = loop_stats;
    }

    pub fn begin(&self, pass: PassSettings) -> Result<()> {
        self.act(|state| {
            state.arrived.clear();
            state.failed.clear();
            let message = state.requests.begin(pass);
            state.queue(&message)
        })
    }

    /// Ends the pass and takes back all workers. Their deaths are no longer reported.
    pub fn rest(&self) -> Result<()> {
        self.act(|state| {
            state.arrived.clear();
            state.failed.clear();
            state.workers.clear();
            state.notices.retain(|it| !matches!(it, Event::WorkerDied(_) | Event::Stuck(_)));
            let message = state.requests.rest();
            state.queue(&message)
        })
    }

    /// Sends the requests that were made since the last [`poll`](Self::poll).
    pub fn flush(&self) {
        self.send(&mut self.shared.lock());
    }

    pub fn propose_seed(&self, proposal: PassSeed) -> Result<()> {
        self.act(|state| {
            state.notices.retain(|notice| !matches!(notice, Event::Seed(_)));
            state.requests.proposal = Some(proposal);
            state.queue(&ToHub::ProposeSeed(proposal))
        })
    }

    pub fn has_had_company(&self) -> bool {
        self.shared.lock().has_had_company
    }

    /// The request is sent by the next [`poll`](Self::poll), so that many requests wake the hub
    /// once.
    pub fn request(&self, request: Request) -> Result<BatchId> {
        let mut state = self.shared.lock();
        let (batch, message) = state.requests.request(request);
        state.has_requests = true;
        state.queue(&message).map(|()| batch)
    }

    /// Does nothing if the hub was replaced meanwhile: the batch will fail there again.
    pub fn substitute(&self, batch: BatchId, substitutes: Vec<(u32, Item)>) -> Result<()> {
        self.act(|state| match take_failed(state, batch) {
            true => state.queue(&ToHub::Substitute(batch, substitutes)),
            false => Ok(()),
        })
    }

    /// Drops a batch that failed. Returns false if it is being prepared anew by another hub.
    pub fn give_up(&self, batch: BatchId, indices: &[u32]) -> Result<bool> {
        self.act(|state| {
            let given_up = take_failed(state, batch) && state.requests.settle(batch, indices);
            if given_up {
                state.queue(&ToHub::Release(batch))?;
            }
            Ok(given_up)
        })
    }

    /// A notice, or else `batch`, or with `in_order` off any batch, if it is there already.
    pub fn poll(&self, batch: Option<BatchId>, in_order: bool) -> Result<Option<Event>> {
        let mut state = self.shared.lock();
        if state.has_requests {
            self.send(&mut state);
        }
        let event = state.notices.pop_front().or_else(|| match in_order {
            true => state.arrived.remove(&batch?),
            false => state.arrived.pop_first().map(|(_, event)| event),
        });
        state.is_listening = event.is_none();
        match (event, &state.fatal) {
            (None, Some(error)) => Err(error.clone()),
            (event, _) => Ok(event),
        }
    }

    /// After a fruitless [`poll`](Self::poll), sleeps until there is news, a signal arrives or
    /// `timeout` passes.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        wait_for(&mut [self.shared.trainer_wakeup.poll()], Some(timeout))?;
        self.shared.trainer_wakeup.reset();
        Ok(())
    }

    /// Pings the hub and waits, briefly, for the answer. Returns what holds the trainer up.
    pub fn refresh(&self) -> Option<PendingTask> {
        self.act(State::ping).ok()?;
        for _ in 0..500 {
            let state = self.shared.lock();
            if state.unanswered == 0 || state.link.is_none() {
                break;
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
        }
        self.shared.lock().pending_task.clone()
    }

    /// Samples prepared by the whole feed, as of the hub's last message.
    pub fn prepared(&self) -> u64 {
        let (earlier, now) = self.shared.lock().prepared;
        earlier + now
    }

    pub fn cursor(&self) -> Option<(u64, Cursor)> {
        self.shared.lock().cursor
    }

    pub fn buffers(&self) -> &BufferPool {
        &self.shared.buffers
    }

    /// Leaves the feed. Later calls of [`poll`](Self::poll) fail with `Cancelled`.
    pub fn close(&self) {
        self.shared.lock().closing = true;
        self.shared.receiver_wakeup.notify();
        if let Some(receiver) = self.receiver.lock().ok().and_then(|mut receiver| receiver.take()) {
            let _ = receiver.join();
        }
    }
}

fn take_failed(state: &mut State, batch: BatchId) -> bool {
    // A failure that is still in `arrived` is a later hub's, and not the one being answered.
    let place = state.failed.iter().position(|failed| *failed == batch);
    place
        .filter(|_| !state.arrived.contains_key(&batch))
        .map(|i| state.failed.swap_remove(i))
        .is_some()
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}
