//! Asks hubs how they are doing.

use std::time::Duration;

use potluck_core::Result;
use potluck_link::{Address, RuntimeDir};

use crate::protocol::{FEED, FeedStatus, ToHub, ToTrainer, UNSHARED, VERSION};

/// Asks every feed in a directory. One that is stopped, or of another version, gives an error.
pub fn statuses(directory: &RuntimeDir) -> Vec<Result<FeedStatus>> {
    statuses_of_kind(directory, FEED)
}

/// The same for the loaders that share nothing. Their feeds have no name.
pub fn unshared_statuses(directory: &RuntimeDir) -> Vec<Result<FeedStatus>> {
    statuses_of_kind(directory, UNSHARED)
}

fn statuses_of_kind(directory: &RuntimeDir, kind: &str) -> Vec<Result<FeedStatus>> {
    let all = Address::all(directory, kind, VERSION);
    all.iter().filter_map(|address| status_at(address, Address::PATIENCE)).collect()
}

/// `None` if no hub is there, or no trainer has joined it yet.
pub(super) fn status_at(address: &Address, patience: Duration) -> Option<Result<FeedStatus>> {
    match address.ask("its hub", &ToHub::Status, patience).transpose()? {
        Ok(ToTrainer::Status(status)) if !status.pipeline.fingerprint.is_empty() => {
            Some(Ok(status))
        }
        Ok(ToTrainer::Refused(error)) | Err(error) => Some(Err(error)),
        Ok(_) => None,
    }
}
