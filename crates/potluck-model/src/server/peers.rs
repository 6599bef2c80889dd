//! The sockets of the model's process: who is there, and what they ask.

use std::os::fd::AsFd;
use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Listener, PeerId, Peers, out_of_turn};
use potluck_shm::{Allocator, Arena, OwnedArena, Region};

use super::work::Work;
use crate::protocol::{Failure, Reply, Request, VERSION};

/// How long the model stays loaded without a user. That is long enough for a `KeepAlive` to connect
/// to a new process.
const LINGER: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
enum Stage {
    NeedsRecipe,
    HasRecipe(Vec<u8>),
    Loading,
    Loaded,
}

pub struct Server {
    /// Each peer that has introduced itself counts as a user of the model.
    peers: Peers,
    stage: Stage,
    /// `None` until the first caller brings the options.
    pub work: Option<Work>,
}

impl Server {
    pub fn new(listener: Listener) -> Result<Self> {
        Ok(Self {
            peers: Peers::new(VERSION, Some(listener))?,
            stage: Stage::NeedsRecipe,
            work: None,
        })
    }

    /// Waits up to `timeout` for something to happen, handles it, and says whether the
    /// server is still needed.
    pub fn serve(&mut self, timeout: Duration) -> bool {
        let timeout = if self.peers.any_identified() { timeout } else { timeout.min(LINGER / 4) };
        self.flush();
        if self.peers.wait(timeout).is_err() {
            return false;
        }
        while let Some((id, request)) = self.peers.pop() {
            if request.and_then(|request| self.handle(id, request)).is_err() {
                self.peers.remove(id);
                self.work.iter_mut().for_each(|work| work.leave(id));
            }
        }
        self.flush();
        // A connection that has sent nothing yet may be a new caller.
        self.peers.idle_time(self.peers.any_identified()) <= LINGER || !self.peers.is_empty()
    }

    fn handle(&mut self, id: PeerId, request: Request) -> Result<()> {
        match (request, &mut self.work) {
            (Request::Call { id: call, block, alone }, Some(work)) => {
                work.call(id, call, block, alone)
            }
            (Request::Release(region), Some(work)) => work.release(id, region),
            (Request::Join { name, options, one_at_a_time }, work) => {
                self.peers.identify(id)?;
                let link = self.peers.link(id)?;
                let inputs = Arena::attach(link.descriptor()?)?;
                let answers = OwnedArena::new(Allocator::default())?;
                let welcome = Reply::Welcome { needs_recipe: self.stage == Stage::NeedsRecipe };
                link.introduce(&welcome, &[answers.as_fd()])?;
                if self.stage == Stage::Loaded {
                    link.queue(&Reply::Loaded)?;
                }
                let work = match work {
                    Some(work) => work,
                    None => work.insert(Work::new(name, options)?),
                };
                work.join(id, inputs, answers, one_at_a_time);
            }
            (Request::Recipe { len }, _) => {
                let mut arena = Arena::attach(self.peers.link(id)?.descriptor()?)?;
                let view = arena.view(Region { offset: 0, len })?;
                if self.stage == Stage::NeedsRecipe {
                    let mut recipe = vec![0; view.len()];
                    view.read(0, &mut recipe)?;
                    self.stage = Stage::HasRecipe(recipe);
                }
            }
            (Request::KeepAlive, _) => self.peers.identify(id)?,
            (Request::Ping, _) => self.peers.link(id)?.queue(&Reply::Pong)?,
            (Request::Status, work) => {
                let status = work.as_ref().map(|work| work.status(self.stage == Stage::Loaded));
                self.peers.link(id)?.queue(&Reply::Status(status.map(Box::new)))?;
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Sends the replies that are owed.
    pub fn flush(&mut self) {
        for (id, reply) in self.work.iter_mut().flat_map(|work| work.replies.drain(..)) {
            self.peers.send(id, |link| link.queue(&reply));
        }
        self.peers.flush();
    }

    pub fn take_recipe(&mut self) -> Option<Vec<u8>> {
        let Stage::HasRecipe(recipe) = &mut self.stage else { return None };
        let recipe = std::mem::take(recipe);
        self.stage = Stage::Loading;
        Some(recipe)
    }

    pub fn loaded(&mut self, outcome: Result<(), Failure>) {
        tracing::info!(succeeded = outcome.is_ok(), "loaded the model");
        self.stage = Stage::Loaded;
        let reply = outcome.map_or_else(Reply::LoadFailed, |()| Reply::Loaded);
        for id in self.work.iter().flat_map(Work::callers) {
            self.peers.send(id, |link| link.queue(&reply));
        }
    }
}

impl Drop for Server {
    /// The address is given up first, so that a caller who hears of a failure starts a new process.
    fn drop(&mut self) {
        self.peers.stop_listening();
        self.flush();
    }
}
