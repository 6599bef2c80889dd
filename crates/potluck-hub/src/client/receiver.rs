//! A trainer's background thread. It copies rows ahead of the training loop, watches the
//! trainer's workers, and finds a new hub when the old one dies or goes silent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Link, wait_for};
use potluck_shm::{Allocation, Doing, Uninherited, gather, take};
use rustix::event::{PollFd, PollFlags};

use super::attachment::{Attachment, BEAT, Hub, HubAddress};
use super::losses::Losses;
use super::reconnect;
use super::state::{Event, Received, Shared, State};
use crate::protocol::{BatchId, Delivery, ToHub, ToTrainer, Welcome};

/// How long a trainer waits for a remote feed that it has lost: enough for a restart.
const REJOIN_PATIENCE: Duration = Duration::from_millis(1500);
/// A trainer that is cut off shares nothing, and needs a window only to plan ahead in.
const CUT_OFF_WINDOW_BYTES: u64 = 64 << 20;
/// Smaller batches that come together are all copied before the training loop is woken.
const TINY_BYTES: usize = 64 << 10;
/// How many hubs in a row may be lost before they have answered a request.
const MAX_LOST_HUBS: u32 = 20;

pub struct Receiver {
    shared: Arc<Shared>,
    address: HubAddress,
    losses: Losses,
}

impl Receiver {
    pub fn new(shared: Arc<Shared>, address: HubAddress) -> Self {
        Self { shared, address, losses: Losses::new(MAX_LOST_HUBS) }
    }

    pub fn run(self) {
        let mut is_first = true;
        let error = loop {
            let began = Instant::now();
            let error = match self.attach(std::mem::take(&mut is_first)) {
                Ok(attachment) => self.serve(attachment, None),
                Err(error) => break error,
            };
            if error.kind != ErrorKind::Unavailable
                || self.shared.lock().closing
                || self.address.sharing().is_none()
            {
                break error;
            }
            // With no request open, a trainer cannot tell a working hub from a broken one. So it
            // does not count the loss, and only pauses before it tries again.
            if !self.shared.lock().requests.is_waiting() {
                std::thread::sleep(BEAT.saturating_sub(began.elapsed()));
            } else if let Err(error) = self.losses.count(&error) {
                break error;
            }
        };
        let mut state = self.shared.lock();
        state.reconnected = None;
        state.workers.clear();
        if state.closing {
            state.notices.clear();
            state.arrived.clear();
        }
        state.fatal = Some(if state.closing { closed() } else { error });
        self.shared.trainer_wakeup.notify();
    }

    fn attach(&self, is_first: bool) -> Result<Attachment> {
        let HubAddress::Remote { relay, join_timeout, .. } = &self.address else {
            let cursor = self.shared.lock().cursor;
            return self.address.attach(cursor, &|| self.shared.lock().closing);
        };
        reconnect::start(&self.shared, self.address.clone())?;
        let deadline = Instant::now() + if is_first { *join_timeout } else { REJOIN_PATIENCE };
        let mut why = Error::unavailable("it does not answer");
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            wait_for(&mut [self.shared.receiver_wakeup.poll()], Some(left))?;
            self.shared.receiver_wakeup.reset();
            let mut state = self.shared.lock();
            match state.reconnected.take() {
                _ if state.closing => return Err(closed()),
                Some(Err(error)) if error.kind == ErrorKind::Unavailable || !is_first => {
                    why = error
                }
                Some(outcome) => return outcome,
                None => {}
            }
        }
        let window_bytes = relay.window_bytes.min(CUT_OFF_WINDOW_BYTES);
        let own = HubAddress::Private { window_bytes, profile: relay.profile.clone() };
        let error = self.serve(own.attach(None, &|| false)?, Some(why));
        self.shared.lock().reconnected.take().and_then(Result::ok).ok_or(error)
    }

    /// Works with one hub until that ends. `cut_off` is why it stands in for a remote one.
    fn serve(&self, attachment: Attachment, cut_off: Option<Error>) -> Error {
        let Attachment { link, mut hub, welcome } = attachment;
        let Err(error) = self.work_with(link, &mut hub, welcome, cut_off);
        self.losses.look_at(&hub.watchdog);
        self.shared.lock().link = None;
        error
    }

    fn work_with(
        &self,
        link: Link,
        hub: &mut Hub,
        welcome: Welcome,
        cut_off: Option<Error>,
    ) -> Result<std::convert::Infallible> {
        // A copy to wait on without the lock.
        let socket = Uninherited::duplicate(&link).doing("copy a socket")?;
        {
            let mut state = self.shared.lock();
            state.link = Some(link);
            let was_cut_off = std::mem::replace(&mut state.is_cut_off, cut_off.is_some());
            if !state.is_cut_off && state.cursor.is_none_or(|(hub, _)| hub != welcome.hub_id) {
                state.cursor = Some((welcome.hub_id, 0));
            }
            state.prepared = (state.prepared.0 + state.prepared.1, 0);
            (state.unanswered, state.pending_task) = (0, None);
            state.has_had_company |= welcome.has_company;
            state.failed.clear();
            let is_successor = state.reporter.joined();
            state.arrived.retain(|_, event| matches!(event, Event::Batch(..)));
            let replay: Vec<_> = state.requests.replay().collect();
            replay.iter().try_for_each(|message| state.queue(message))?;
            let workers: Vec<_> = state.workers.keys().copied().collect();
            workers.into_iter().try_for_each(|number| state.introduce(number))?;
            state.notices.push_back(match cut_off {
                Some(why) => Event::CutOff(why),
                None if is_successor && !was_cut_off => Event::HubReplaced,
                None => Event::Joined(welcome),
            });
            self.notify(&mut state);
        }

        let mut said_goodbye = false;
        loop {
            let mut state = self.shared.lock();
            if state.closing {
                // A last ping lets the watchdog kill a hub that was stopped, which would never
                // exit.
                if !std::mem::replace(&mut said_goodbye, true) {
                    state.ping()?;
                } else if state.unanswered == 0 {
                    return Err(closed());
                }
            }
            if matches!(state.reconnected, Some(Ok(_))) {
                return Err(Error::unavailable("the remote feed is back"));
            }
            let (is_beat, is_answer_owed) =
                (hub.watchdog.until_beat().is_zero(), state.unanswered > 0);
            if is_beat {
                state.reporter.news().map_or(Ok(()), |news| state.queue(&news))?;
                if !is_answer_owed && state.requests.is_waiting() {
                    state.ping()?;
                }
            }
            let link = state.link.as_mut().ok_or_else(closed)?;
            // A hub that hung up may have said why, so reading reports the loss.
            let interest = link.flush().map_or(PollFlags::IN, |()| link.interest());
            let lent = state.workers.values();
            let workers: Vec<_> = lent.map(|w| (w.loan.number, w.process.clone())).collect();
            drop(state);
            if is_beat {
                hub.watchdog.beat(is_answer_owed)?;
            }

            let mut fds = vec![PollFd::new(&socket, interest), self.shared.receiver_wakeup.poll()];
            fds.extend(workers.iter().filter_map(|(_, process)| process.poll()));
            wait_for(&mut fds, Some(BEAT))?;
            if !fds[1].revents().is_empty() {
                self.shared.receiver_wakeup.reset();
            }
            let may_have_died = is_beat || fds[2..].iter().any(|fd| !fd.revents().is_empty());
            for (number, dead) in workers.iter().filter(|(_, it)| may_have_died && it.has_ended()) {
                let mut state = self.shared.lock();
                // It may have been taken back meanwhile, and its number given to another.
                if !state.workers.get(number).is_some_and(|it| Arc::ptr_eq(&it.process, dead)) {
                    continue;
                }
                state.workers.remove(number);
                state.notices.push_back(Event::WorkerDied(*number));
                self.notify(&mut state);
            }
            if !fds[0].revents().is_empty() {
                hub.watchdog.heard();
                self.read(hub)?;
            }
        }
    }

    fn read(&self, hub: &mut Hub) -> Result<()> {
        self.shared.lock().link.as_mut().ok_or_else(closed)?.fill()?;
        loop {
            let mut state = self.shared.lock();
            let Some(message) = state.link.as_mut().ok_or_else(closed)?.pop()? else {
                if !state.arrived.is_empty() {
                    self.notify(&mut state);
                }
                return Ok(());
            };
            if matches!(message, ToTrainer::Batch(..) | ToTrainer::Failed(..)) {
                self.losses.forget();
            }
            match message {
                ToTrainer::Batch(id, delivery) => {
                    let private = hub.private.as_ref().filter(|_| delivery.exclusive().is_some());
                    let block = private.and_then(|private| private.blocks.try_recv().ok());
                    if state.closing || !state.requests.is_open(id) {
                        state.queue(&ToHub::Release(id))?;
                    } else {
                        drop(state);
                        self.receive(id, delivery, block, hub)?;
                    }
                }
                ToTrainer::Failed(id, failures) if state.requests.is_open(id) => {
                    state.failed.push(id);
                    state.arrived.insert(id, Event::Failed(id, failures));
                    self.notify(&mut state);
                }
                ToTrainer::Pong(pong) => {
                    state.unanswered = state.unanswered.saturating_sub(1);
                    (state.prepared.1, state.pending_task) = (pong.prepared, pong.pending_task);
                }
                ToTrainer::Company => state.has_had_company = true,
                ToTrainer::Agreed(agreement) => {
                    state.notices.push_back(Event::Agreed(agreement));
                }
                ToTrainer::Seed(agreed) => {
                    if state
                        .requests
                        .proposal
                        .take_if(|own| own.pass_and_rank == agreed.pass_and_rank)
                        .is_some()
                    {
                        state.notices.push_back(Event::Seed(agreed.seed));
                        self.notify(&mut state);
                    }
                }
                ToTrainer::Mismatch(mismatch) => {
                    state.notices.push_back(Event::Mismatch(mismatch));
                    self.notify(&mut state);
                }
                ToTrainer::Outdated(change) | ToTrainer::StreamOutdated(change) => {
                    state.notices.push_back(Event::Outdated(change));
                    self.notify(&mut state);
                }
                ToTrainer::Stuck(number, task) => {
                    let is_older = |event: &Event| matches!(event, Event::Stuck(t) if t.own_worker == Some(number));
                    state.notices.retain(|event| !is_older(event));
                    state.notices.extend(task.map(Event::Stuck));
                    self.notify(&mut state);
                }
                ToTrainer::Refused(error) => return Err(error),
                ToTrainer::Failed(..) | ToTrainer::Welcome(_) | ToTrainer::Status(_) => {}
            }
        }
    }

    /// With a hold on its `block`, the batch need not be copied.
    fn receive(
        &self,
        id: BatchId,
        delivery: Delivery,
        block: Option<Allocation>,
        hub: &mut Hub,
    ) -> Result<()> {
        let Delivery {
            parts,
            indices,
            origins,
            counts,
            lane_state,
            stream_state,
            cursor,
            prepared,
            ..
        } = delivery;
        let pieces = match (&hub.private, block) {
            (Some(private), Some(block)) => {
                let unread = self.shared.lock().arrived.len();
                vec![take(private.arena(), block, &parts[0].rows, unread, &self.shared.buffers)?]
            }
            _ => gather(&mut hub.arena, &parts, &self.shared.buffers)?,
        };
        let columns = || pieces.iter().flat_map(|piece| &piece.columns);
        self.shared.buffers.keep_at_least(3 * columns().count());
        let is_tiny = columns().map(|column| column.bytes.len()).sum::<usize>() < TINY_BYTES;

        let mut state = self.shared.lock();
        state.prepared.1 = prepared;
        if !state.is_cut_off {
            state.cursor = state.cursor.map(|(hub, known)| (hub, known.max(cursor)));
        }
        state.queue(&ToHub::Release(id))?;
        if state.requests.settle(id, &indices) {
            let received = Received { pieces, indices, origins, counts, lane_state, stream_state };
            state.arrived.insert(id, Event::Batch(id, received));
            if !is_tiny {
                self.notify(&mut state);
            }
        }
        Ok(())
    }

    fn notify(&self, state: &mut State) {
        if std::mem::take(&mut state.is_listening) {
            self.shared.trainer_wakeup.notify();
        }
    }
}

fn closed() -> Error {
    Error::cancelled("the loader was closed")
}
