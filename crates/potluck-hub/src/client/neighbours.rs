//! Why jobs with one `share` name share nothing, and what to change.
//!
//! A trainer's warning, `status` and `doctor` all take their words from here. The jobs may have
//! been started in either way, so the words name both a loader's argument and `potluck run`'s option.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use potluck_core::outline::{Entry, first_difference};

use crate::protocol::{FeedStatus, StreamDifference, TrainerStatus};

/// Trainers that have each read this many rows, with hardly a hit, will get no more later.
const TELLING_ROWS: u64 = 64;
/// Two different orders have a few samples in the same place, but not one in this many.
const CHANCE: u64 = 8;
/// A shorter list is more likely to hold settings or transforms than samples.
const TABLE_ROWS: usize = 32;
const ANY: &str = "pass order=\"any\" and no seed= (or use `potluck run --order any`)";

/// The feeds in which other jobs have the loader that matches this feed's.
///
/// A job often has several loaders under one name. Its training loader is compared neither with its
/// own validation loader nor with another job's.
pub fn counterparts<'a>(
    feed: &'a FeedStatus,
    all: &'a [FeedStatus],
) -> impl Iterator<Item = &'a FeedStatus> {
    let are_apart = |a: &FeedStatus, b: &FeedStatus| {
        a.name == b.name && !have_a_job_in_common(a, b) && have_a_rank_in_common(a, b)
    };
    let is_closest = move |from: &FeedStatus, to: &FeedStatus| {
        let mut rivals =
            all.iter().filter(|it| are_apart(from, it) && have_a_job_in_common(it, to));
        rivals.all(|rival| likeness(from, rival) <= likeness(from, to))
    };
    let others = all.iter().filter(move |it| !it.trainers.is_empty() && are_apart(feed, it));
    others.filter(move |other| is_closest(feed, other) && is_closest(other, feed))
}

pub fn have_a_job_in_common(feed: &FeedStatus, other: &FeedStatus) -> bool {
    feed.trainers.iter().any(|a| other.trainers.iter().any(|b| a.job == b.job))
}

/// Each rank of a job may have its own part of a stream, and so a feed of its own.
fn have_a_rank_in_common(feed: &FeedStatus, other: &FeedStatus) -> bool {
    feed.trainers.is_empty()
        || feed.trainers.iter().any(|a| other.trainers.iter().any(|b| a.rank == b.rank))
}

fn likeness(feed: &FeedStatus, other: &FeedStatus) -> (bool, usize) {
    let theirs: HashSet<_> = other.pipeline.parts.iter().collect();
    let common = feed.pipeline.parts.iter().filter(|part| theirs.contains(part));
    (feed.order == other.order, common.count())
}

/// What keeps two feeds of one name apart.
pub fn why_apart(feed: &FeedStatus, other: &FeedStatus) -> String {
    let has_order = |order: &str| feed.order == order || other.order == order;
    // What an outline holds depends on the order, so outlines of two orders cannot be compared.
    if feed.order != other.order {
        let advice = if has_order("latest") {
            "An endless stream shares only with its like".into()
        } else if has_order("stream") {
            "An iterable dataset shares only with its like".into()
        } else if has_order("drawn") {
            format!(
                "A sampler that draws with replacement shares only with its like. Give every job \
                 that sampler, and {ANY}"
            )
        } else {
            one_order(&[feed, other])
        };
        return format!("order=: {:?} against {:?}. {advice}", feed.order, other.order);
    }
    match first_difference(&feed.pipeline.parts, &other.pipeline.parts) {
        Some(difference) => format!("{difference}. {}", one_dataset(&difference, feed, other)),
        None => "their datasets were vouched for and then changed, or one's hub is ending".into(),
    }
}

fn may_reorder(feeds: &[&FeedStatus]) -> bool {
    let fixed = feeds.iter().filter(|feed| feed.order == "fixed");
    fixed.flat_map(|feed| &feed.trainers).all(|trainer| trainer.may_reorder)
}

/// How jobs that read one dataset in different orders can come to share.
pub fn one_order(feeds: &[&FeedStatus]) -> String {
    match may_reorder(feeds) {
        true => format!("If the order of the samples is free, {ANY} in every job"),
        false => "If the order of the samples is free, use shuffle=True in place of the sampler. \
                  Otherwise give every job the same sampler and seed it alike, or keep the work with potluck.cache"
            .into(),
    }
}

/// How jobs whose datasets have this `difference` can come to share.
fn one_dataset(difference: &str, feed: &FeedStatus, other: &FeedStatus) -> String {
    const SAME: &str = "that the same in every job, or keep the work before it with potluck.cache";
    let outline = &feed.pipeline.parts;
    let path = difference.split([':', ' ']).next().unwrap_or_default();
    let split = ["._indices", ".indices"].iter().find_map(|name| Some(path.split_once(name)?.0));
    let is_split = path == "indices" || split.is_some();
    let class = whole_class(outline);
    let subset = format!("split the whole dataset with torch's Subset({class}(whole), indices)");
    let free = match may_reorder(&[feed, other]) {
        true => ANY.into(),
        false => format!("use shuffle=True and {ANY}"),
    };
    let shuffle = if feed.order == "fixed" { format!(", and {free}") } else { String::new() };
    match feed.order.as_str() {
        _ if path == "samples" => {
            "Their datasets look alike, but the audit found other samples".into()
        }
        "latest" | "stream" => format!("Make {SAME}"),
        "drawn" => format!("Draws with replacement need equal datasets and weights. Make {SAME}"),
        "fixed" if path == "indices" || split == Some("dataset") => format!(
            "Splits of one dataset share what they have in common only if their order is free. \
             If it is, {free}"
        ),
        "any" if split == Some("dataset") => format!(
            "Potluck cannot look through this split. Give every job the whole dataset with a \
             SubsetRandomSampler, and {ANY}"
        ),
        _ if is_split => format!("Potluck cannot look through to that split, so {subset}{shuffle}"),
        _ => match differing_table(outline, &other.pipeline.parts) {
            Some(table) => format!(
                "If {} holds a fold or another part of the same data, {subset}{shuffle}. \
                 Otherwise make {SAME}",
                table.replace(char::is_control, "?")
            ),
            None => format!("Make {SAME}"),
        },
    }
}

/// The class of the dataset, under any `Subset`.
fn whole_class(outline: &[Entry]) -> String {
    let paths =
        std::iter::successors(Some("dataset".to_owned()), |it| Some(format!("{it}.dataset")));
    let texts = paths.map_while(|path| outline.iter().find(|entry| entry.0 == path));
    let class = texts.filter_map(|(_, text)| text.split(' ').next()).find(|it| *it != "Subset");
    class.unwrap_or("Dataset").escape_debug().to_string()
}

/// The path of the outermost data frame, array or long list that differs.
fn differing_table<'a>(ours: &'a [Entry], theirs: &[Entry]) -> Option<&'a str> {
    const CLASSES: [&str; 6] = ["Frame", "Series", "array", "Array", "Tensor", "Table"];
    let is_table = |text: &str| match text.split(' ').collect::<Vec<_>>()[..] {
        [_, "of", rows, _] => rows.parse().is_ok_and(|rows: usize| rows >= TABLE_ROWS),
        [class, digest] => digest.starts_with('#') && CLASSES.iter().any(|it| class.ends_with(it)),
        _ => false,
    };
    let differs = |ours: &Entry| theirs.iter().any(|it| it.0 == ours.0 && it.1 != ours.1);
    let mut parts = ours.iter().rev().filter(|(path, _)| path != "dataset");
    parts.find(|part| is_table(&part.1) && differs(part)).map(|(path, _)| path.as_str())
}

/// Why the jobs in one feed have taken hardly a row of each other's, if that is so.
pub fn why_no_hits(feed: &FeedStatus) -> Option<String> {
    if feed.order == "stream" {
        return feed.trainers.iter().find_map(|it| why_stream_has_no_hits(feed, it.job, false));
    }
    let mut jobs = BTreeMap::<_, u64>::new();
    for trainer in feed.trainers.iter().filter(|trainer| trainer.delivered >= TELLING_ROWS) {
        *jobs.entry(trainer.job).or_default() += trainer.delivered;
    }
    why_no_hits_among(feed, jobs.into_values())
}

/// Why a job takes no rows of the others that read its finite stream, if that is so.
/// Only the trainer knows whether it `expects_hits` yet, since it reads each lane's start itself.
pub fn why_stream_has_no_hits(feed: &FeedStatus, job: u64, expects_hits: bool) -> Option<String> {
    let (own, others): (Vec<_>, Vec<_>) = feed.trainers.iter().partition(|it| it.job == job);
    let is_left_behind = |it: &&TrainerStatus| {
        feed.hits < it.delivered / CHANCE && others.iter().any(|ahead| ahead.misses >= it.delivered)
    };
    let why = match own.iter().find_map(|trainer| trainer.stream_difference) {
        Some(StreamDifference::Workers) => {
            "their streams are divided differently. Give every job the same num_workers and the \
             same number of ranks, and if the stream has a large state_dict, the same batch_size"
        }
        Some(StreamDifference::Seeds) => {
            "their workers begin with other random numbers. Give every job's loader \
             generator=torch.Generator().manual_seed(0), and give a seed to every generator that \
             the dataset holds, as in .shuffle(seed=0)"
        }
        Some(StreamDifference::Samples) => {
            "the stream does not repeat: with the same dataset and the same seeds, the jobs begin \
             differently. Does it use the clock, or a generator without a seed? Seed it with a \
             fixed number, or with torch.utils.data.get_worker_info().seed"
        }
        None if expects_hits && own.iter().any(is_left_behind) => {
            "the job ahead is more than a window away. Start the jobs together, or give every job \
             a larger window= (`potluck run --window`)"
        }
        None => return None,
    };
    Some(why.into())
}

/// Like [`why_no_hits`], but the loaders of one job count apart, as trials in threads should.
pub fn why_loaders_have_no_hits(feed: &FeedStatus) -> Option<String> {
    let delivered = feed.trainers.iter().map(|trainer| trainer.delivered);
    why_no_hits_among(feed, delivered.filter(|rows| *rows >= TELLING_ROWS))
}

/// `delivered` has the number of rows that each reader got.
fn why_no_hits_among(feed: &FeedStatus, delivered: impl Iterator<Item = u64>) -> Option<String> {
    let delivered: Vec<_> = delivered.collect();
    // Every reader but the one that is furthest ahead could have had only hits.
    let possible = delivered.iter().sum::<u64>() - delivered.iter().max()?;
    let is_settled = feed.trainers.iter().all(|trainer| trainer.is_admitted);
    (feed.order == "fixed" && feed.hits < possible / CHANCE && is_settled).then(|| {
        format!(
            "under order=\"fixed\" jobs share only the samples that they read in the same order, \
             with the same seed= and within a window of each other. {}",
            one_order(&[feed])
        )
    })
}

/// Why a trainer of the feed `own`, in a job with so many `ranks`, shares nothing with its
/// neighbours. `all` are the feeds of its name.
pub fn why_alone(ranks: usize, own: &FeedStatus, all: &[FeedStatus]) -> Option<String> {
    let processes: BTreeSet<_> = own.trainers.iter().map(|it| (it.job, it.pid)).collect();
    if processes.len() > ranks {
        return why_no_hits(own);
    }
    // Jobs that share their training set need no warning that their validation sets differ.
    let meets = |other: &FeedStatus| {
        all.iter().any(|it| have_a_job_in_common(it, own) && have_a_job_in_common(it, other))
    };
    let other = counterparts(own, all).find(|other| !meets(other))?;
    let pid = other.trainers.first()?.pid;
    Some(format!("the job with pid {pid} is set up otherwise: {}", why_apart(own, other)))
}
