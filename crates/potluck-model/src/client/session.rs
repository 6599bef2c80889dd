//! A client's connection to one model process, for as long as that lives.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use potluck_core::{Error, ErrorKind, Result};
use potluck_link::{Connection, Link, Process, SocketClaim, wait_for};
use potluck_shm::{Arena, BufferPool, Part, Piece, Region, gather};
use rustix::event::PollFd;

use super::Model;
use crate::protocol::{Reply, Request, VERSION};
use crate::rows::Outbox;

/// A process is given up after this many checks in a row heard nothing. They are counted,
/// not timed, so a client that was itself stopped does not blame the model.
const SILENT_CHECKS: u32 = 10;
/// An interpreter may start slowly, from a network file system say.
const SILENT_CHECKS_AT_START: u32 = 6 * SILENT_CHECKS;
const EXIT_WAIT: Duration = Duration::from_millis(500);

/// `Unavailable` from any method means that the process is lost.
pub struct Session {
    pub link: Link,
    claim: SocketClaim,
    /// The process and the arena of its answers, once it has welcomed this client.
    server: Option<(Process, Arena)>,
    pub loaded: bool,
    checked: Instant,
    silent_checks: u32,
}

impl Session {
    pub fn open(model: &Model, inputs: &Outbox, one_at_a_time: bool) -> Result<Self> {
        let Connection { socket, claim } = model.connect_or_start()?;
        let mut link = Link::new(socket, VERSION)?;
        let (name, options) = (model.name.clone(), model.options.clone());
        let join = Request::Join { name, options, one_at_a_time };
        link.queue_with(&join, &[Process::current()?.as_fd(), inputs.as_fd()])?;
        Ok(Self {
            link,
            claim,
            server: None,
            loaded: false,
            checked: Instant::now(),
            silent_checks: 0,
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        // A process that has left may have had a last word, so reading reports the loss.
        match self.link.flush() {
            Err(error) if error.kind == ErrorKind::Unavailable => Ok(()),
            flushed => flushed,
        }
    }

    /// Waits up to `timeout` for something to read.
    pub fn read(&mut self, timeout: Duration) -> Result<()> {
        let mut fds = [PollFd::new(&self.link, self.link.interest())];
        wait_for(&mut fds, Some(timeout))?;
        if !fds[0].revents().is_empty() {
            self.link.fill()
        } else if self.has_ended(Duration::ZERO) {
            Err(Error::unavailable("its process ended"))
        } else {
            Ok(())
        }
    }

    fn has_ended(&self, wait: Duration) -> bool {
        self.server.as_ref().is_some_and(|(process, _)| process.wait(Some(wait)))
    }

    /// The next reply, other than those that only concern the connection.
    pub fn pop(&mut self, model: &Model) -> Result<Option<Reply>> {
        while let Some(reply) = self.link.pop()? {
            (self.checked, self.silent_checks) = (Instant::now(), 0);
            match reply {
                Reply::Welcome { needs_recipe } => {
                    let process = self.link.descriptor()?.into();
                    self.server = Some((process, Arena::attach(self.link.descriptor()?)?));
                    if needs_recipe {
                        self.send_recipe((*model.recipe).as_ref())?;
                    }
                }
                Reply::Loaded => self.loaded = true,
                Reply::Pong => {}
                reply => return Ok(Some(reply)),
            }
        }
        Ok(None)
    }

    fn send_recipe(&mut self, recipe: &[u8]) -> Result<()> {
        let (mut arena, len) = (Arena::create()?, recipe.len() as u64);
        arena.grow(len)?;
        arena.view(Region { offset: 0, len })?.write(0, recipe)?;
        self.link.queue_with(&Request::Recipe { len }, &[arena.as_fd()])
    }

    /// Copies an answer out of shared memory, and gives its region back.
    pub fn collect(&mut self, block: Region, rows: u32, buffers: &BufferPool) -> Result<Piece> {
        self.link.queue(&Request::Release(block))?;
        let early = || Error::internal("an answer came before the welcome");
        let (_, answers) = self.server.as_mut().ok_or_else(early)?;
        let piece =
            gather(answers, &[Part { block, serial: 0, rows: (0..rows).collect() }], buffers)?
                .pop();
        let piece = piece.ok_or_else(|| Error::internal("an answer is empty"))?;
        buffers.keep_at_least(2 * piece.columns.len());
        Ok(piece)
    }

    /// Pings a quiet process, and makes way for another if it is stopped. A busy model
    /// is not quiet: its stand-in answers.
    pub fn check_pulse(&mut self, patience: Duration) -> Result<()> {
        if self.checked.elapsed() < patience / SILENT_CHECKS {
            return Ok(());
        }
        self.checked = Instant::now();
        self.silent_checks += 1;
        match &self.server {
            Some((process, _)) if self.silent_checks > SILENT_CHECKS => process.kill(),
            None if self.silent_checks > SILENT_CHECKS_AT_START => {}
            _ => return self.link.queue(&Request::Ping),
        }
        Err(Error::unavailable("its process stopped answering"))
    }

    /// Keeps the next connection away from a process that is lost but still has its socket.
    pub fn abandon(&self) {
        if !self.has_ended(EXIT_WAIT) && self.silent_checks > SILENT_CHECKS {
            self.claim.release();
        }
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
