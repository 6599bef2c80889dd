use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use potluck_core::{Error, Result};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A duration drawn uniformly between two, so that hosts do not all retry at once.
pub fn jitter(low: Duration, high: Duration) -> Duration {
    // Forked processes inherit the thread's generator, and would all draw the same.
    let seed = rand::random::<u64>() ^ u64::from(std::process::id());
    StdRng::seed_from_u64(seed).random_range(low.min(high)..=low.max(high))
}

/// Sleeps for at least [`jitter`]`(low, high)`.
pub fn delay(low: Duration, high: Duration) {
    thread::sleep(jitter(low, high));
}

/// A repeating wait that can be cancelled. It lets a caller with its own thread do what a
/// [`PeriodicTimer`] does.
pub struct Ticker {
    interval: Duration,
    cancelled: Mutex<bool>,
    changed: Condvar,
}

impl Ticker {
    /// Refuses an interval of zero, which would spin.
    pub fn new(interval: Duration) -> Result<Self> {
        if interval.is_zero() {
            return Err(Error::invalid("a timer's interval must be more than 0"));
        }
        Ok(Self { interval, cancelled: Mutex::new(false), changed: Condvar::new() })
    }

    /// Gives true after a whole interval, or false as soon as the ticker is cancelled.
    pub fn wait(&self) -> bool {
        let cancelled = self.cancelled.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(cancelled, self.interval, |done| !*done);
        !*waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Ends this wait and every later one.
    pub fn cancel(&self) {
        *self.cancelled.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_all();
    }
}

/// Calls a function on a thread of its own, with one interval before each call.
/// Dropping the timer cancels it.
pub struct PeriodicTimer {
    ticker: Arc<Ticker>,
    thread: Option<JoinHandle<()>>,
}

impl PeriodicTimer {
    /// Starts the thread, under the name given.
    pub fn start(
        name: &str,
        interval: Duration,
        mut function: impl FnMut() + Send + 'static,
    ) -> Result<Self> {
        let ticker = Arc::new(Ticker::new(interval)?);
        let theirs = Arc::clone(&ticker);
        let thread = thread::Builder::new().name(name.replace('\0', "")).spawn(move || {
            while theirs.wait() {
                function();
            }
        });
        let thread =
            thread.map_err(|why| Error::internal(format!("cannot start a timer: {why}")))?;
        Ok(Self { ticker, thread: Some(thread) })
    }

    /// Ends the thread, after any call under way. When the function itself calls this, it does
    /// not wait.
    pub fn cancel(&mut self) {
        self.ticker.cancel();
        if let Some(thread) = self.thread.take_if(|it| it.thread().id() != thread::current().id()) {
            // A panic in the function has been printed already.
            let _ = thread.join();
        }
    }
}

impl Drop for PeriodicTimer {
    fn drop(&mut self) {
        self.cancel();
    }
}
