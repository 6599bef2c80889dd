//! What keeps a feed apart from the others that a user might expect it to share with.

use potluck_hub::client::neighbours::{counterparts, have_a_job_in_common, why_apart, why_no_hits};
use potluck_hub::protocol::FeedStatus;

use crate::snapshot::title;

const MAX_LISTED: usize = 5;
const RENAME: &str = "only the name differs. Give both jobs one name, with share= or \
                      `potluck run --share`";

/// A sentence about each such feed of another job.
pub fn reasons(feed: &FeedStatus, all: &[FeedStatus]) -> Vec<String> {
    if feed.trainers.is_empty() {
        return Vec::new();
    }
    let is_twin = |other: &&FeedStatus| {
        let is_alike = feed.order == other.order && feed.pipeline == other.pipeline;
        let is_other_job = !other.trainers.is_empty() && !have_a_job_in_common(feed, other);
        is_alike && is_other_job && feed.name != other.name
    };
    let twins = all.iter().filter(is_twin).map(|other| (other, RENAME.into()));
    let no_hits = why_no_hits(feed).map(|why| format!("Its jobs share nothing: {why}."));
    counterparts(feed, all)
        .map(|other| (other, why_apart(feed, other)))
        .chain(twins)
        .map(|(other, why)| format!("It does not share with {}: {why}.", title(other)))
        .take(MAX_LISTED)
        .chain(no_hits)
        .collect()
}
