//! What a relay and a gateway say to each other. Most of it is the hub's own protocol, with the
//! number of the trainer or worker that it concerns.

use potluck_hub::PeerId;
use potluck_hub::protocol::{self, Loan, ToHub, ToTrainer, ToWorker};
use potluck_link::ProtocolVersion;
use serde::{Deserialize, Serialize};

/// Two hosts talk only if this is the same on both.
pub fn version() -> String {
    let version = protocol::VERSION.0 ^ VERSION.0;
    format!("{}+{:08x}", env!("CARGO_PKG_VERSION"), version as u32)
}

pub const VERSION: ProtocolVersion = ProtocolVersion::of(include_str!("wire.rs"));

/// A feed, as an endpoint knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listing {
    /// The trainers' `share`.
    pub name: String,
    /// `any`, `fixed` or `latest`.
    pub order: String,
    /// The fingerprint of the trainers' dataset and code.
    pub fingerprint: Vec<u8>,
    /// Names and digests of what is in the fingerprint.
    pub parts: Vec<(String, String)>,
    /// The window that a trainer asked for.
    pub window_bytes: u64,
    /// The length of the dataset, if it has one.
    pub samples: Option<u64>,
}

/// A message from a relay to the gateway.
#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    /// The first message.
    Open(Listing),
    /// A peer that is not known yet is a new trainer. `Done` has the block as its body.
    Say(PeerId, ToHub),
    Lend {
        trainer: PeerId,
        worker: PeerId,
        loan: Loan,
    },
    /// A worker's progress word has changed.
    Progress(PeerId, u64),
    Close(PeerId),
}

/// A message from the gateway to a relay. A part with an empty region stands for a collated batch,
/// which stayed on the relay's host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Down {
    Trainer(PeerId, ToTrainer),
    Worker(PeerId, ToWorker),
    /// The message's body is a block, which the relay must keep under this serial number. The relay
    /// also keeps the blocks that it sent to the gateway.
    Block(u64),
    /// The relay may drop this block. If it is needed later, the gateway sends it again.
    Forget(u64),
}
