//! How a feed names its trainers and workers, and what it needs of the server that runs it.

use potluck_shm::Region;

use crate::protocol::{Progress, ToTrainer, ToWorker};

/// One connection. The caller picks the numbers and never reuses one.
pub type PeerId = u64;

/// What a feed can find out about a worker without asking it.
pub trait WorkerInspector {
    fn progress(&mut self, region: Region) -> Progress;

    /// Whether a process of the hub's own host is stopped by a signal or a debugger.
    fn is_stopped(&mut self, pid: u32) -> bool;
}

#[derive(Debug)]
pub enum Outgoing {
    Trainer(ToTrainer),
    Worker(ToWorker),
}
