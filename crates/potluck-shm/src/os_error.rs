use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use potluck_core::{Error, Result};

static IS_SERVER: AtomicBool = AtomicBool::new(false);

/// From now on, advice to raise a limit says whose limit this process has. A server's errors reach
/// other jobs than the one that started it, and those would raise their own limits in vain.
pub fn advise_as_server() {
    IS_SERVER.store(true, Ordering::Relaxed);
}

/// Turns a failed system call into an error that says what to change.
pub trait Doing<T> {
    /// `action` completes "Potluck could not ...".
    fn doing(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let advice = match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS) => {
                    ". Raise `ulimit -n`, or lower num_workers"
                }
                Some(libc::ENOMEM | libc::ENOSPC) => {
                    ". Lower window= (`potluck run --window`), prefetch_factor or batch_size, or \
                     raise the memory limit (`ulimit -v`, or the container's)"
                }
                Some(libc::EFBIG) => {
                    ". Lower window= (`potluck run --window`), or raise `ulimit -f`"
                }
                _ => "",
            };
            let whose = match !advice.is_empty() && IS_SERVER.load(Ordering::Relaxed) {
                true => {
                    ". The limit is that of the first job, which started the process that the jobs \
                     share. To raise it, end them all and start each with the higher limit"
                }
                false => "",
            };
            Error::internal(format!("Potluck could not {action}: {cause}{advice}{whose}"))
        })
    }
}

/// Starts a thread that nobody waits for.
pub fn spawn<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop).doing("start a thread")
}
