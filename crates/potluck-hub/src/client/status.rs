use std::time::Duration;

use potluck_core::{ErrorKind, Result};
use potluck_link::{Address, Link, RuntimeDir};

use crate::protocol::{FEED, FeedStatus, ToHub, ToTrainer, VERSION};

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Report {
    Feed(Box<FeedStatus>),
    /// A hub that is stopped, of another version, or another user's.
    Unreadable(String),
}

/// Asks every hub in a directory how it is doing.
pub fn survey(directory: &RuntimeDir) -> Vec<Report> {
    let feeds = directory.addresses().into_iter().filter(|address| address.is_kind(FEED));
    let report = |address| match ask(directory, &address) {
        Err(error) if error.kind == ErrorKind::Unavailable => None,
        asked => asked.unwrap_or_else(|error| Some(Report::Unreadable(error.message))),
    };
    feeds.filter_map(report).collect()
}

fn ask(directory: &RuntimeDir, address: &Address) -> Result<Option<Report>> {
    let Some(connection) = directory.connect(address)? else { return Ok(None) };
    let mut link = Link::new(connection.socket, VERSION)?;
    link.queue(&ToHub::Status)?;
    Ok(match link.receive(Some(PATIENCE))? {
        Some(ToTrainer::Status(status)) => {
            (!status.name.is_empty()).then_some(Report::Feed(status.into()))
        }
        Some(ToTrainer::Refused(error)) => return Err(error),
        _ => Some(Report::Unreadable("its hub does not answer".into())),
    })
}
