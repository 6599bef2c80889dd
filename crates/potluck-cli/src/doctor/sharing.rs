//! What sharing gains a feed, what more of it would, and what keeps two feeds apart.

use std::collections::{BTreeMap, BTreeSet};

use potluck_hub::protocol::{FeedStatus, Pipeline};

use super::title;
use crate::rates::{FeedRates, ratio};

/// A feed that prepares this many times what its fastest trainer reads could share better.
const WASTEFUL: f64 = 1.5;
const MAX_LISTED: usize = 5;
/// The part that covers the whole dataset, and the argument that replaces it.
const WHOLES: [&str; 2] = ["dataset", "fingerprint="];

/// The findings about the feed's own trainers.
pub fn within(feed: &FeedStatus, rates: &FeedRates) -> Vec<String> {
    let cpus = rates.work.cpu_seconds;
    if rates.delivered == 0.0 {
        return Vec::new();
    }
    if feed.trainers.len() < 2 {
        return vec![format!(
            "It has one trainer. Each further job with this dataset and name would save the \
             {cpus:.2} CPUs that its samples take."
        )];
    }
    let saved = rates.cpus_saved;
    let mut findings = vec![format!(
        "Sharing saves {saved:.2} CPUs: {:.0} samples a second are delivered, and {:.0} prepared.",
        rates.delivered, rates.prepared
    )];
    let fastest = rates.trainers.iter().flatten().map(|rates| rates.samples).fold(0.0, f64::max);
    let excess = ratio(rates.prepared, fastest);
    if excess >= WASTEFUL && rates.trainers.iter().all(Option::is_some) {
        let cause = match feed.order.as_str() {
            "fixed" => {
                "Under order=\"fixed\", only trainers with one seed and within a window of each other share"
            }
            _ => "Trainers may read different shards, or else a larger window= would help",
        };
        findings.push(format!(
            "It prepares {excess:.1} times what its fastest trainer reads. {cause}."
        ));
    }
    findings
}

/// A finding about each other feed that a user might expect to be this one.
pub fn beside(feed: &FeedStatus, all: &[FeedStatus]) -> Vec<String> {
    let others = all.iter().filter(|other| other.hub_pid != feed.hub_pid);
    others
        .filter_map(|other| {
            Some(format!("It does not share with {}: {}.", title(other), why_apart(feed, other)?))
        })
        .take(MAX_LISTED)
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
    let mut differing = differing(&feed.pipeline, &other.pipeline);
    if feed.order != other.order {
        // What else is recorded depends on the order.
        differing.retain(|name| WHOLES.iter().any(|whole| name.starts_with(whole)));
        differing.insert(0, "order=");
    }
    if differing.is_empty() {
        return Some(
            "their datasets were vouched for and then changed, or one's hub is ending".into(),
        );
    }
    let more = if differing.len() > MAX_LISTED { ", and more" } else { "" };
    let listed = differing.iter().take(MAX_LISTED).map(|name| printable(name));
    Some(format!("they differ in {}{more}", listed.collect::<Vec<_>>().join(", ")))
}

/// The smallest parts that both have and that differ. A whole differs with any of its parts.
fn differing<'a>(one: &'a Pipeline, other: &Pipeline) -> Vec<&'a str> {
    let theirs: BTreeMap<_, _> = other.parts.iter().map(|(name, digest)| (name, digest)).collect();
    let differs =
        |(name, digest): &&(String, String)| theirs.get(name).is_some_and(|d| *d != digest);
    let names: BTreeSet<_> =
        one.parts.iter().filter(differs).map(|(name, _)| name.as_str()).collect();
    let holds = |whole: &str, part: &str| {
        part.strip_prefix(whole).is_some_and(|step| step.starts_with(['.', '[', ' ']))
    };
    let smallest = names.iter().filter(|whole| !names.iter().any(|part| holds(whole, part)));
    let mut smallest: Vec<_> = smallest.copied().collect();
    // These follow from the dataset, so they are news only if nothing else is.
    if smallest.iter().any(|name| name.starts_with("dataset")) {
        smallest.retain(|name| !["samples", "length"].contains(name));
    }
    smallest
}

fn printable(name: &str) -> String {
    name.replace(char::is_control, "?")
}
