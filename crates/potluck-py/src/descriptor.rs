use std::os::fd::{BorrowedFd, RawFd};

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited};

/// Copies a descriptor that a Python object holds open.
#[allow(unsafe_code)]
pub fn duplicate(fd: RawFd) -> Result<Uninherited> {
    if fd < 0 {
        return Err(Error::invalid(format!("{fd} is not a descriptor")));
    }
    // SAFETY: it is not -1, and the Python caller keeps it open during the call.
    Uninherited::duplicate(unsafe { BorrowedFd::borrow_raw(fd) }).doing("copy a socket")
}
