//! A client's connection to one model process, for as long as that lives.

use std::os::fd::AsFd;
use std::time::Duration;

use potluck_core::{Error, Result};
use potluck_link::{Connection, Link, Patience, Watchdog, out_of_turn};
use potluck_shm::{Arena, BufferPool, OwnedArena, Part, Piece, Region, gather};

use super::Model;
use crate::protocol::{Reply, Request};

/// The model's `patience` is divided into this many beats.
const SILENT_BEATS: u32 = 10;

/// `Unavailable` from any method means that the process is lost.
pub struct Session {
    pub link: Link,
    watchdog: Watchdog,
    /// The arena of its answers, once the process has welcomed this client.
    answers: Option<Arena>,
    pub loaded: bool,
}

impl Session {
    pub fn open(model: &Model, inputs: &OwnedArena, one_at_a_time: bool) -> Result<Self> {
        let Connection { mut link, claim } = model.address.connect_or_start(&model.command)?;
        let (name, options) = (model.name.clone(), model.options.clone());
        link.introduce(&Request::Join { name, options, one_at_a_time }, &[inputs.as_fd()])?;
        let patience = Patience {
            subject: "its process",
            beat: model.patience / SILENT_BEATS,
            // An interpreter may start slowly, for example from a network file system.
            first_beats: 6 * SILENT_BEATS,
            later_beats: SILENT_BEATS,
        };
        Ok(Self {
            link,
            watchdog: Watchdog::new(patience, Some(claim)),
            answers: None,
            loaded: false,
        })
    }

    /// Sends what is queued, and waits up to `timeout` for something to read. It pings a quiet
    /// process. A model that is busy is not quiet, because its background thread answers.
    pub fn exchange(&mut self, timeout: Duration) -> Result<()> {
        if self.link.exchange(Some(timeout))? {
            self.watchdog.heard();
        } else if self.wait_for_exit(Duration::ZERO) && !self.link.exchange(Some(Duration::ZERO))? {
            return Err(Error::unavailable("its process ended"));
        } else if self.watchdog.until_beat().is_zero() {
            self.watchdog.beat(true)?;
            self.link.queue(&Request::Ping)?;
        }
        Ok(())
    }

    /// Whether this client started the process or was welcomed by it. Only such a client can tell
    /// that a process died while it was loading the model.
    pub fn saw_it_start(&self) -> bool {
        self.answers.is_some() || self.watchdog.claim.iter().any(|c| c.output().is_some())
    }

    /// Says whether the model's process has ended.
    pub fn wait_for_exit(&self, timeout: Duration) -> bool {
        self.watchdog.process.as_ref().is_some_and(|process| process.wait(Some(timeout)))
    }

    /// The next reply, other than those that only concern the connection.
    pub fn pop(&mut self, model: &Model) -> Result<Option<Reply>> {
        while let Some(reply) = self.link.pop()? {
            match reply {
                Reply::Welcome { needs_recipe } => {
                    self.watchdog.process = Some(self.link.process()?);
                    self.answers = Some(Arena::attach(self.link.descriptor()?)?);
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
        let answers = self.answers.as_mut().ok_or_else(out_of_turn)?;
        let part = Part { block, serial: 0, rows: (0..rows).collect() };
        let piece = gather(answers, &[part], buffers)?.pop();
        let piece = piece.ok_or_else(|| Error::internal("an answer is empty"))?;
        buffers.keep_at_least(2 * piece.columns.len());
        Ok(piece)
    }
}
