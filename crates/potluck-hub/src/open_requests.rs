//! A trainer's record of what it has asked for and not received.
//!
//! The hub is disposable because this can tell a new hub all that it must know.

use std::collections::BTreeMap;

use crate::protocol::{BatchId, PassSeed, PassSettings, Request, ToHub};

#[derive(Debug, Default)]
pub struct OpenRequests {
    pass: PassSettings,
    pub proposal: Option<PassSeed>,
    open: BTreeMap<BatchId, Request>,
    next_batch: BatchId,
    pub is_resting: bool,
}

impl OpenRequests {
    pub fn begin(&mut self, pass: PassSettings) -> ToHub {
        self.open.clear();
        self.pass = pass.clone();
        ToHub::Begin(pass)
    }

    pub fn rest(&mut self) -> ToHub {
        self.begin(PassSettings::default());
        (self.is_resting, self.proposal) = (true, None);
        ToHub::Rest
    }

    pub fn request(&mut self, request: Request) -> (BatchId, ToHub) {
        let batch = self.next_batch;
        self.next_batch += 1;
        self.open.insert(batch, request.clone());
        (batch, ToHub::Request(batch, request))
    }

    pub fn is_open(&self, batch: BatchId) -> bool {
        self.open.contains_key(&batch)
    }

    pub fn is_waiting(&self) -> bool {
        !self.open.is_empty() || self.proposal.is_some()
    }

    /// Records that a batch, which met these needs, is in the trainer's own memory or was
    /// given up. Returns false for a batch of an earlier pass.
    pub fn settle(&mut self, batch: BatchId, indices: &[u32]) -> bool {
        if self.open.remove(&batch).is_none() {
            return false;
        }
        for bitmap in &mut self.pass.needs {
            for index in indices {
                if let Some(byte) = bitmap.get_mut(*index as usize / 8) {
                    *byte &= !(1 << (index % 8));
                }
            }
        }
        true
    }

    /// What to tell a new hub.
    pub fn replay(&self) -> impl Iterator<Item = ToHub> {
        let requests = self.open.iter().map(|(id, request)| ToHub::Request(*id, request.clone()));
        let proposal = self.proposal.map(ToHub::ProposeSeed);
        let first = if self.is_resting { ToHub::Rest } else { ToHub::Begin(self.pass.clone()) };
        std::iter::once(first).chain(requests).chain(proposal)
    }
}
