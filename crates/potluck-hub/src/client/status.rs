use potluck_core::Result;
use potluck_link::{Address, RuntimeDir};

use crate::protocol::{FEED, FeedStatus, ToHub, ToTrainer, VERSION};

/// Asks every hub in a directory. One that is stopped, or of another version, gives an error.
pub fn statuses(directory: &RuntimeDir) -> Vec<Result<FeedStatus>> {
    let ask = |address: &Address| match address.ask("its hub", &ToHub::Status).transpose()? {
        Ok(ToTrainer::Status(status)) if !status.name.is_empty() => Some(Ok(status)),
        Ok(ToTrainer::Refused(error)) | Err(error) => Some(Err(error)),
        Ok(_) => None,
    };
    Address::all(directory, FEED, VERSION).iter().filter_map(ask).collect()
}
