//! The model's process.
//!
//! The thread that runs the model also serves the sockets, so a call crosses no thread.
//! While it is away in the model, a background thread serves them: it queues and refuses
//! calls, answers `potluck status`, and notices when the last user has gone.

mod peers;
mod work;

use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Listener, Process};
use potluck_shm::{Piece, spawn};

use crate::protocol::Failure;
use crate::rows::Rows;
use peers::Server;
use work::Work;

const BACKGROUND_INTERVAL: Duration = Duration::from_millis(5);
/// How long the process may outlive its server: the model may be stuck, or may have left
/// threads behind.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// Serves one model. Load it from [`recipe`](Self::recipe), report that through
/// [`loaded`](Self::loaded), then follow each [`next_batch`](Self::next_batch) with
/// [`finish`](Self::finish). After `None`, exit.
pub struct Host(Arc<Mutex<Option<Server>>>);

/// Serves one round. A server that is no longer needed is closed, and then this gives `None`.
fn serve(server: &mut Option<Server>, timeout: Duration) -> Option<&mut Server> {
    server.take_if(|server| !server.serve(timeout));
    server.as_mut()
}

impl Host {
    /// Takes over the socket of the client that started this process with `arguments`.
    /// The process is killed if it is still there soon after its last user left.
    pub fn start(arguments: &[OsString]) -> Result<Self> {
        let server = Arc::new(Mutex::new(Some(Server::new(Listener::inherit(arguments)?.0)?)));
        let (host, process) = (Self(server.clone()), Process::current()?);
        spawn("potluck-model", move || {
            // While the model is idle, its thread serves the sockets and holds the lock. This loop
            // is blocked then, and uses no CPU.
            while serve(&mut host.server(), Duration::ZERO).is_some() {
                thread::sleep(BACKGROUND_INTERVAL);
            }
            thread::sleep(EXIT_GRACE);
            process.kill();
        })?;
        Ok(Self(server))
    }

    fn server(&self) -> MutexGuard<'_, Option<Server>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a client to say how the model is loaded.
    pub fn recipe(&self) -> Option<Vec<u8>> {
        let mut server = self.server();
        loop {
            if let Some(recipe) = server.as_mut()?.take_recipe() {
                return Some(recipe);
            }
            serve(&mut server, Duration::MAX);
        }
    }

    /// After a failure the server closes, so that the next call tries afresh.
    pub fn loaded(&self, outcome: Result<(), Failure>) {
        let has_failed = outcome.is_err();
        self.server().take_if(|server| {
            server.loaded(outcome);
            has_failed
        });
    }

    /// Waits for the next batch, padded, in memory that the model may keep.
    pub fn next_batch(&self) -> Option<Piece> {
        let mut server = self.server();
        loop {
            let wait = server.as_ref()?.work.as_ref().map_or(Duration::MAX, Work::time_to_batch);
            let server = serve(&mut server, wait)?;
            if let Some(batch) = server.work.as_mut().and_then(Work::begin) {
                server.flush();
                return Some(batch);
            }
        }
    }

    /// Gives each caller in the batch its rows of the outputs. After a failure the batch is halved
    /// and both parts are handed out again, until one call is to blame.
    pub fn finish(&self, outputs: Result<Rows<'_>, Failure>) {
        if let Some(server) = &mut *self.server()
            && let Some(work) = &mut server.work
        {
            work.finish(outputs);
            server.flush();
        }
    }

    /// Stops serving. Clients take their unanswered calls to a new process.
    pub fn close(&self) {
        self.server().take();
    }
}
