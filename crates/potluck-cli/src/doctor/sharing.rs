//! What sharing gains a feed, and what more of it would.

use potluck_hub::protocol::FeedStatus;

use crate::rates::{FeedRates, ratio};

/// A feed that prepares this many times what its fastest trainer reads could share better.
const WASTEFUL: f64 = 1.5;

/// The findings about the feed's own trainers.
pub fn within(feed: &FeedStatus, rates: &FeedRates) -> Vec<String> {
    let cpus = rates.work.cpu_seconds;
    if rates.delivered == 0.0 {
        return Vec::new();
    }
    if feed.name.is_empty() {
        return vec![format!(
            "With share=, each further job with this dataset would save the {cpus:.2} CPUs that \
             its samples take."
        )];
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
