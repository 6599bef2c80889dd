//! A [`Window`] that threads read through named cursors, and extend from a [`Source`].
//!
//! No code of the user runs under the lock: the source, an element's `clone` and
//! its `drop` may all block, panic or come back to the window.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::Error;
use crate::window::{Cursor, Window};

const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// Where elements come from. The window makes one call at a time.
pub trait Source {
    /// What readers get, behind an `Arc`.
    type Element;
    /// Goes to the one reader whose read called [`next`](Self::next).
    type Error: From<Error>;

    /// The next element and its size in bytes, or `None` after the last.
    fn next(&self) -> Result<Option<(Self::Element, u64)>, Self::Error>;
}

impl<T, F: Fn() -> Result<Option<(T, u64)>, Error>> Source for F {
    type Element = T;
    type Error = Error;

    fn next(&self) -> Result<Option<(T, u64)>, Error> {
        self()
    }
}

/// What a [`SharedWindow`] has done and holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// Reads of an element that another read produced.
    pub hits: u64,
    /// Reads that extended the window.
    pub misses: u64,
    /// The size of the elements held.
    pub bytes: u64,
}

/// One sequence, produced once for many readers. Whoever is first at its end extends it.
///
/// ```
/// use potluck_core::shared_window::SharedWindow;
///
/// let window = SharedWindow::new(|| Ok(Some(("a batch", 7))), 1024);
/// assert_eq!(window.get("first")?, window.get("second")?);
/// assert_eq!((window.stats().misses, window.stats().hits), (1, 1));
/// # Ok::<(), potluck_core::Error>(())
/// ```
pub struct SharedWindow<S: Source> {
    source: S,
    state: Mutex<State<S::Element>>,
    changed: Condvar,
}

struct State<T> {
    window: Window<Arc<T>>,
    cursors: HashMap<String, Cursor>,
    extender: Option<ThreadId>,
    ended: bool,
    cancelled: Option<Error>,
    hits: u64,
    misses: u64,
}

impl<T> State<T> {
    fn read(&mut self, trainer: &str) -> Option<Arc<T>> {
        let cursor = match self.cursors.get_mut(trainer) {
            Some(cursor) => cursor,
            None => self.cursors.entry(trainer.to_owned()).or_default(),
        };
        self.window.read(cursor).cloned()
    }

    fn check_open(&self) -> Result<(), Error> {
        self.cancelled.clone().map_or(Ok(()), Err)
    }
}

type Read<S> = Result<Option<Arc<<S as Source>::Element>>, <S as Source>::Error>;

impl<S: Source> SharedWindow<S> {
    /// Keeps the newest `max_bytes` of the source. Nothing is read until a reader asks.
    pub fn new(source: S, max_bytes: u64) -> Self {
        let state = State {
            window: Window::new(max_bytes),
            cursors: HashMap::new(),
            extender: None,
            ended: false,
            cancelled: None,
            hits: 0,
            misses: 0,
        };
        Self { source, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// The source that it was made with.
    pub fn source(&self) -> &S {
        &self.source
    }

    /// The next element for `trainer`, or `None` once it has read the source's last.
    pub fn get(&self, trainer: &str) -> Read<S> {
        self.get_interruptibly(trainer, || Ok(()))
    }

    /// Like [`get`](Self::get), but while it waits for another reader it calls
    /// `interrupt` now and then, and gives up with that error.
    pub fn get_interruptibly(
        &self,
        trainer: &str,
        mut interrupt: impl FnMut() -> Result<(), S::Error>,
    ) -> Read<S> {
        if trainer.is_empty() {
            return Err(Error::invalid("the trainer id is empty").into());
        }
        let me = thread::current().id();
        loop {
            let mut state = self.lock();
            state.check_open()?;
            if let Some(element) = state.read(trainer) {
                state.hits += 1;
                return Ok(Some(element));
            }
            if state.ended {
                return Ok(None);
            }
            match state.extender {
                None => {
                    state.extender = Some(me);
                    drop(state);
                    return self.extend(trainer);
                }
                Some(extender) if extender == me => {
                    let message = format!("the source read past its own window as {trainer:?}");
                    return Err(Error::invalid(message).into());
                }
                Some(_) => drop(self.changed.wait_timeout(state, INTERRUPT_INTERVAL)),
            }
            interrupt()?;
        }
    }

    fn extend(&self, trainer: &str) -> Read<S> {
        let _turn = Turn(self);
        let next = self.source.next()?;
        // Declared before the lock is taken, so that they are dropped after it is released.
        let next = next.map(|(element, bytes)| (Arc::new(element), bytes));
        let _evicted;
        let mut state = self.lock();
        state.check_open()?;
        let Some((element, bytes)) = &next else {
            state.ended = true;
            return Ok(None);
        };
        let max_bytes = state.window.max_bytes();
        if *bytes > max_bytes {
            let message = format!("an element of {bytes} bytes exceeds max_bytes={max_bytes}");
            return Err(Error::invalid(message).into());
        }
        _evicted = state.window.push(Arc::clone(element), *bytes);
        state.misses += 1;
        Ok(state.read(trainer))
    }

    /// Makes every waiting and later read fail with `error`. The first error stays.
    pub fn cancel(&self, error: Error) {
        self.lock().cancelled.get_or_insert(error);
        self.changed.notify_all();
    }

    /// Whether [`cancel`](Self::cancel) was called.
    pub fn is_cancelled(&self) -> bool {
        self.lock().cancelled.is_some()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let state = self.lock();
        Stats { hits: state.hits, misses: state.misses, bytes: state.window.bytes() }
    }

    fn lock(&self) -> MutexGuard<'_, State<S::Element>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends a reader's turn at the source, however the call ends.
struct Turn<'a, S: Source>(&'a SharedWindow<S>);

impl<S: Source> Drop for Turn<'_, S> {
    fn drop(&mut self) {
        self.0.lock().extender = None;
        self.0.changed.notify_all();
    }
}
