//! Why jobs with one `share` name share nothing, and what to change.
//!
//! A trainer's warning, `status` and `doctor` all take their words from here.

use std::collections::BTreeSet;

use potluck_core::outline::{Entry, first_difference};

use crate::protocol::FeedStatus;

/// Trainers that have each read this many rows, with no hit among them, will get none later.
const TELLING_ROWS: u64 = 64;
const REORDER: &str = "If the order of the samples is free, pass order=\"any\" in every job";

/// What keeps two feeds of one name apart.
pub fn why_apart(feed: &FeedStatus, other: &FeedStatus) -> String {
    // What an outline holds depends on the order, so outlines of two orders cannot be compared.
    if feed.order != other.order {
        let advice = match [&feed.order, &other.order].iter().any(|order| *order == "drawn") {
            true => "A sampler that draws with replacement shares only with its like",
            false => REORDER,
        };
        return format!("order=: {:?} against {:?}. {advice}", feed.order, other.order);
    }
    match first_difference(&feed.pipeline.parts, &other.pipeline.parts) {
        Some(difference) => format!("{difference}. {}", advice(&difference, &feed.pipeline.parts)),
        None => "their datasets were vouched for and then changed, or one's hub is ending".into(),
    }
}

fn advice(difference: &str, outline: &[Entry]) -> String {
    let path = difference.split([':', ' ']).next().unwrap_or_default();
    let split = ["._indices", ".indices"].iter().find_map(|name| Some(path.split_once(name)?.0));
    match (path, split) {
        ("samples", _) => "Their datasets look alike, but the audit found other samples".into(),
        ("indices", _) | (_, Some("dataset")) => {
            format!("Splits of one dataset share what they have in common. {REORDER}")
        }
        (_, Some(_)) => {
            let root = outline.iter().find(|(path, _)| path == "dataset");
            let class = root.and_then(|(_, text)| text.split(' ').next()).unwrap_or("dataset");
            let class = class.escape_debug();
            format!(
                "Potluck cannot look through {class} to the split inside it. Wrap the whole \
                 dataset and split that, as in Subset({class}(whole), indices)"
            )
        }
        _ => {
            "Make that the same in every job, or keep the work before it with potluck.cache".into()
        }
    }
}

/// Why the processes in one feed have taken no row of each other's, if that is so.
pub fn why_no_hits(feed: &FeedStatus) -> Option<String> {
    let readers = feed.trainers.iter().filter(|trainer| trainer.delivered >= TELLING_ROWS);
    let readers: BTreeSet<_> = readers.map(|trainer| trainer.pid).collect();
    let is_settled = feed.trainers.iter().all(|trainer| trainer.is_admitted);
    (feed.order == "fixed" && feed.hits == 0 && is_settled && readers.len() > 1).then(|| {
        format!(
            "under order=\"fixed\" jobs share only the samples that they read in the same order, \
             with the same seed= and within a window of each other. {REORDER}"
        )
    })
}

/// Why process `pid` of a job with so many `ranks` shares nothing with its neighbours. A job may
/// have several loaders under one name, so a process that it meets in any feed is no stranger.
pub fn why_alone(
    pid: u32,
    ranks: usize,
    own: &FeedStatus,
    others: &[FeedStatus],
) -> Option<String> {
    let pids = |feed: &FeedStatus| feed.trainers.iter().map(|t| t.pid).collect::<BTreeSet<_>>();
    if pids(own).len() > ranks {
        return why_no_hits(own);
    }
    let joined = others.iter().chain([own]).map(pids).filter(|pids| pids.contains(&pid));
    let known: BTreeSet<_> = joined.flatten().collect();
    others.iter().find_map(|other| {
        let stranger = pids(other).into_iter().find(|pid| !known.contains(pid))?;
        Some(format!("the job with pid {stranger} is set up otherwise: {}", why_apart(own, other)))
    })
}
