//! What a model's process and its clients say to each other.

use potluck_core::Error;
use potluck_core::batching::Options;
use potluck_link::ProtocolVersion;
use potluck_shm::Region;
use serde::{Deserialize, Serialize};

use crate::Status;

pub const KIND: &str = "model";
pub const VERSION: ProtocolVersion =
    ProtocolVersion::of(concat!(include_str!("protocol.rs"), include_str!("status.rs")));

/// Numbers the calls of one client.
pub type CallId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes with the sender's pidfd and its arena of inputs. The options of the first client to
    /// join apply to all.
    Join {
        name: String,
        options: Options,
        one_at_a_time: bool,
    },
    /// Keeps the model loaded without calling it. Comes with the sender's pidfd.
    KeepAlive,
    /// Comes with an arena that starts with the recipe.
    Recipe {
        len: u64,
    },
    /// Calls that were in flight at a crash run `alone`, to find the one to blame.
    Call {
        id: CallId,
        block: Region,
        alone: bool,
    },
    /// The sender has copied this answer.
    Release(Region),
    Ping,
    Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Comes with the server's pidfd and the arena of this client's answers.
    Welcome {
        needs_recipe: bool,
    },
    /// The model has been loaded, so the client may now send calls.
    Loaded,
    LoadFailed(Failure),
    /// The model is about to run this call alone, so the call is to blame if the process dies.
    /// `None` says that the process has survived that piece of the call.
    RunningAlone(Option<CallId>),
    /// The call was not queued.
    Refused(CallId, Error),
    Answer(CallId, Result<Region, Failure>),
    Pong,
    Status(Option<Box<Status>>),
}

/// Why a call has no answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Potluck(Error),
    /// An exception of the user's code. Only Python reads it.
    Raised(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Potluck(error)
    }
}
