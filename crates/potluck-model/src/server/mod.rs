//! The model's process.
//!
//! The thread that runs the model also serves the sockets, so a call crosses no thread.
//! While it is away in the model, a stand-in serves them instead: it queues and refuses
//! calls, answers `potluck status`, and notices when the last user has gone.

mod meter;
mod peers;
mod watch;
mod work;

use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Process, SocketClaim};
use potluck_shm::{Doing, Piece};
use rustix::process::{Resource, Rlimit};

use crate::protocol::Failure;
use crate::rows::Rows;
use peers::Server;

const STAND_IN_INTERVAL: Duration = Duration::from_millis(5);
/// How long the process may outlive its server: the model may be stuck, or may have left
/// threads behind.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// Serves one model. Load it from [`recipe`](Self::recipe), report that through
/// [`loaded`](Self::loaded), then follow each [`next_batch`](Self::next_batch) with
/// [`answer`](Self::answer) or [`fail`](Self::fail). After `None`, exit.
pub struct Host(Arc<Mutex<Server>>);

impl Host {
    /// Takes over the socket of the client that started this process with `arguments`.
    /// The process is killed if it is still there soon after its last user left.
    pub fn start(arguments: &[OsString]) -> Result<Self> {
        // Each caller takes four descriptors. Best effort.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let (claim, listener, _) = SocketClaim::inherit(arguments)?;
        let server = Arc::new(Mutex::new(Server::new(claim, listener)?));
        let (stand_in, process) = (Self(server.clone()), Process::current()?);
        let serve = move || {
            stand_in.stand_in();
            thread::sleep(EXIT_GRACE);
            process.kill();
        };
        thread::Builder::new().name("potluck-model".into()).spawn(serve).doing("start a thread")?;
        Ok(Self(server))
    }

    fn stand_in(&self) {
        // An idle model waits with the lock held, so this loop then sleeps too.
        while self.server().serve(Duration::ZERO) {
            thread::sleep(STAND_IN_INTERVAL);
        }
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a client to say how the model is loaded.
    pub fn recipe(&self) -> Option<Vec<u8>> {
        let mut server = self.server();
        while server.serve(Duration::MAX) {
            if let Some(recipe) = server.take_recipe() {
                return Some(recipe);
            }
        }
        None
    }

    /// After a failure the server closes, so that the next call tries afresh.
    pub fn loaded(&self, outcome: Result<(), Failure>) {
        self.server().loaded(outcome);
    }

    /// Waits for the next batch, padded, in memory that the model may keep.
    pub fn next_batch(&self) -> Option<Piece> {
        let mut server = self.server();
        loop {
            let wait = server.work.as_ref().map_or(Duration::MAX, work::Work::time_to_batch);
            if !server.serve(wait) {
                return None;
            }
            if let Some(batch) = server.work.as_mut().and_then(work::Work::begin) {
                server.flush();
                return Some(batch);
            }
        }
    }

    /// Gives each caller in the batch its rows of `outputs`.
    pub fn answer(&self, outputs: Rows<'_>) {
        self.finish(Ok(outputs));
    }

    /// Halves the batch and hands out both parts again, until one call is to blame.
    pub fn fail(&self, failure: Failure) {
        self.finish(Err(failure));
    }

    fn finish(&self, outcome: Result<Rows<'_>, Failure>) {
        let mut server = self.server();
        if let Some(work) = &mut server.work {
            work.finish(outcome);
        }
        server.flush();
    }

    /// Stops serving. Clients take their unanswered calls to a new process.
    pub fn close(&self) {
        self.server().close();
    }
}
