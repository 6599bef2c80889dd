//! What sharing gains a feed, and what more of it would.

use std::collections::BTreeMap;

use potluck_hub::client::neighbours::{one_order, why_no_hits};
use potluck_hub::protocol::FeedStatus;

use crate::rates::{FeedRates, ratio};

/// A feed that prepares this many times what its fastest job reads could share better.
const WASTEFUL: f64 = 1.5;
const WIDEN: &str = "give every job a larger window= (`potluck run --window`)";

/// The findings about the feed's own trainers.
pub fn within(feed: &FeedStatus, rates: &FeedRates) -> Vec<String> {
    if rates.delivered == 0.0 {
        return Vec::new();
    }
    let mut jobs = BTreeMap::<_, f64>::new();
    for (trainer, rates) in feed.trainers.iter().zip(&rates.trainers) {
        *jobs.entry(trainer.job).or_default() += rates.map_or(0.0, |rates| rates.samples);
    }
    if jobs.len() < 2 {
        return of_one_job(feed, rates.work.cpu_seconds);
    }
    let saved = rates.cpus_saved;
    let mut findings = vec![format!(
        "Sharing saves {saved:.2} CPUs: {:.0} samples a second are delivered, and {:.0} prepared.",
        rates.delivered, rates.prepared
    )];
    let excess = ratio(rates.prepared, jobs.into_values().fold(0.0, f64::max));
    if excess >= WASTEFUL && rates.trainers.iter().all(Option::is_some) {
        let cause = match feed.order.as_str() {
            "fixed" => format!(
                "If the jobs read one order but are far apart, {WIDEN}. {}",
                one_order(&[feed])
            ),
            "stream" => why_no_hits(feed).map_or_else(
                || format!("If the jobs are far apart, {WIDEN}"),
                |why| format!("The jobs share nothing, because {why}"),
            ),
            _ => format!("Unless the jobs read different samples, {WIDEN}"),
        };
        findings
            .push(format!("It prepares {excess:.1} times what its fastest job reads. {cause}."));
    }
    findings
}

fn of_one_job(feed: &FeedStatus, cpus: f64) -> Vec<String> {
    let saving = format!("would save the {cpus:.2} CPUs that its samples take");
    if feed.name.is_empty() {
        let may_share = feed.trainers.iter().all(|trainer| !trainer.cannot_share);
        return Vec::from_iter(may_share.then(|| {
            format!(
                "With share= or `potluck run --share`, each further job with this dataset {saving}."
            )
        }));
    }
    let order = match feed.order.as_str() {
        "fixed" => ", order",
        "stream" => ", seed",
        _ => "",
    };
    let mut findings = vec![format!(
        "It has one job. Each further job with this dataset{order} and name {saving}."
    )];
    let reading = feed.trainers.iter().filter(|trainer| trainer.workers > 0);
    let mut pids: Vec<_> = reading.map(|trainer| trainer.pid).collect();
    pids.sort_unstable();
    if let Some(&[pid, _]) =
        pids.windows(2).find(|pair| pair[0] == pair[1]).filter(|_| feed.hits == 0)
    {
        findings.push(format!(
            "The loaders of pid {pid} count as one job, so they share no sample. If they are \
             trials in threads, run each trial in a process of its own."
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use potluck_hub::protocol::TrainerStatus;

    use super::*;
    use crate::rates::TrainerRates;

    /// Two trainers, given by job and pid, that each read 100 samples a second and share none.
    fn advice(order: &str, may_reorder: bool, trainers: [(u64, u32); 2]) -> String {
        let trainer =
            |(job, pid)| TrainerStatus { job, pid, workers: 1, may_reorder, ..Default::default() };
        let (name, order, trainers) = ("sweep".into(), order.into(), trainers.map(trainer).into());
        let feed = FeedStatus { name, order, trainers, ..FeedStatus::default() };
        let trainers = vec![Some(TrainerRates { samples: 100.0, waiting: 0.0 }); 2];
        let rates = FeedRates { prepared: 200.0, delivered: 200.0, trainers, ..Default::default() };
        within(&feed, &rates).join(" ")
    }

    #[test]
    fn each_cause_of_waste_gets_its_own_advice() {
        let (jobs, ranks, threads) = ([(1, 1), (2, 2)], [(1, 1), (1, 2)], [(1, 1), (1, 1)]);
        for (order, may_reorder, trainers, expected, wrong) in [
            ("any", true, jobs, "--window", "order"),
            ("fixed", true, jobs, "--order any", "same sampler"),
            ("fixed", false, jobs, "same sampler", "any"),
            ("any", true, ranks, "one job", "thread"),
            ("any", true, threads, "process of its own", "window"),
        ] {
            let advice = advice(order, may_reorder, trainers);
            assert!(advice.contains(expected) && !advice.contains(wrong), "{advice}");
        }
    }
}
