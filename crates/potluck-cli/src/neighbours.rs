//! What keeps a feed apart from the others that a user might expect it to share with.

use potluck_hub::client::neighbours;
use potluck_hub::protocol::FeedStatus;

use crate::snapshot::title;

const MAX_LISTED: usize = 5;

/// A sentence about each such feed that has a trainer.
pub fn reasons(feed: &FeedStatus, all: &[FeedStatus]) -> Vec<String> {
    let others =
        all.iter().filter(|other| other.hub_pid != feed.hub_pid && !other.trainers.is_empty());
    let no_hits =
        neighbours::why_no_hits(feed).map(|why| format!("Its jobs share nothing: {why}."));
    others
        .filter_map(|other| {
            Some(format!("It does not share with {}: {}.", title(other), why_apart(feed, other)?))
        })
        .take(MAX_LISTED)
        .chain(no_hits)
        .collect()
}

fn why_apart(feed: &FeedStatus, other: &FeedStatus) -> Option<String> {
    if feed.name != other.name {
        let is_twin = feed.order == other.order && feed.pipeline == other.pipeline;
        return is_twin.then(|| {
            "only the name differs. With one share= each sample would be prepared once for both"
                .into()
        });
    }
    Some(neighbours::why_apart(feed, other))
}
