use std::io;

use potluck_core::{Error, Result};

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
            Error::internal(format!("Potluck could not {action}: {cause}{advice}"))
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
