//! Whether a feed repeats work that `potluck.cache` would keep.

use potluck_hub::protocol::FeedStatus;

use crate::rates::{FeedRates, INPUT_BOUND};
use crate::snapshot::Snapshot;

pub fn suggestion(
    feed: &FeedStatus,
    rates: &FeedRates,
    now: &Snapshot,
    earlier: &Snapshot,
) -> Option<String> {
    let calls = |at: &Snapshot| at.cache.map_or(0, |cache| cache.totals.hits + cache.totals.misses);
    if calls(now) > calls(earlier) || feed.order == "latest" {
        return None;
    }
    if feed.trainers.iter().any(|trainer| trainer.repeats) {
        return Some(
            "Its dataset draws no random number, so each pass and each later job repeats the same \
             work. potluck.cache(dataset) would do it once."
                .into(),
        );
    }
    let is_starved = rates.trainers.iter().flatten().any(|rates| rates.waiting >= INPUT_BOUND);
    (is_starved && feed.trainers.iter().any(|trainer| trainer.activity.pass > 0)).then(|| {
        "It reads the same samples in each pass. potluck.cache around the steps that are not \
         random, such as decoding, would do those once."
            .into()
    })
}
