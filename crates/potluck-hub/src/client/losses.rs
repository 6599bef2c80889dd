//! Counts the hubs that a trainer has lost in a row, so that it does not restart them for ever.

use std::cell::{Cell, RefCell};

use potluck_core::{Error, Result};
use potluck_link::{SocketClaim, Watchdog};

pub struct Losses {
    limit: u32,
    count: Cell<u32>,
    /// The socket of the last of them.
    claim: RefCell<Option<SocketClaim>>,
    /// What the last of them that this trainer started wrote to standard error.
    output: RefCell<Option<String>>,
}

impl Losses {
    pub fn new(limit: u32) -> Self {
        Self { limit, count: Cell::new(0), claim: RefCell::new(None), output: RefCell::new(None) }
    }

    /// Notes what the hub of `watchdog` wrote before it was lost.
    pub fn look_at(&self, watchdog: &Watchdog) {
        let output = watchdog.claim.as_ref().and_then(SocketClaim::output);
        self.output.replace_with(|earlier| output.or(earlier.take()));
        self.claim.replace(watchdog.claim.clone());
    }

    /// Counts one more, and returns how many there are. Fails if that is too many.
    pub fn count(&self, cause: &Error) -> Result<u32> {
        let count = self.count.get() + 1;
        self.count.set(count);
        if count < self.limit {
            return Ok(count);
        }
        // No successor will replace its socket.
        self.claim.take().iter().for_each(SocketClaim::release);
        let explanation = match self.output.borrow().as_deref() {
            None => "Another job started it, and that job's error has what it wrote".into(),
            // A smaller window would not help, since a new hub begins with an empty one.
            Some("") => "It wrote nothing, so it was probably killed or stopped from outside. If \
                         `dmesg` shows a lack of memory, lower batch_size or give the job more \
                         memory"
                .into(),
            Some(output) => format!("It wrote:\n{output}"),
        };
        Err(Error::internal(format!(
            "the feed's hub was lost {count} times in a row before it gave a batch ({cause}). \
             {explanation}"
        )))
    }

    /// Starts again, because a hub has done its work.
    pub fn forget(&self) {
        self.count.set(0);
        self.claim.take();
        self.output.take();
    }
}
