//! Whether a feed's trainers wait for their input, and what more workers would gain.

use potluck_hub::protocol::{FeedStatus, WorkerState};

use crate::rates::{FeedRates, INPUT_BOUND, ratio};
use crate::snapshot::workers_in;

/// Workers that have a task for less of their time are not what the trainers wait for.
const FULLY_BUSY: f64 = 0.7;
/// Workers that wait for a CPU this much of their busy time have none to spare.
const CROWDED: f64 = 0.25;
/// A smaller gain is not worth a restart.
const WORTHWHILE: f64 = 1.1;
/// How fast a loop that does nothing but wait could go is unknown.
const MAX_SPEEDUP: f64 = 10.0;

pub fn findings(feed: &FeedStatus, rates: &FeedRates) -> Vec<String> {
    let seen = feed.trainers.iter().zip(&rates.trainers).filter_map(|(t, r)| Some((t.pid, (*r)?)));
    let active: Vec<_> = seen.filter(|(_, r)| r.samples > 0.0 || r.waiting > 0.0).collect();
    let Some((pid, worst)) = active.iter().max_by(|a, b| a.1.waiting.total_cmp(&b.1.waiting))
    else {
        return vec!["Idle: no trainer asked for a batch. Longer --seconds may catch one.".into()];
    };
    let percent = 100.0 * worst.waiting;
    let mut findings = Vec::new();
    if worst.waiting < INPUT_BOUND {
        findings.push(format!(
            "Not input-bound: no trainer waits more than {percent:.0}% of its time. More workers \
             would gain nothing."
        ));
    } else {
        let starved = active.iter().filter(|(_, rates)| rates.waiting >= INPUT_BOUND).count();
        let speedup = (1.0 / (1.0 - worst.waiting)).min(MAX_SPEEDUP);
        let or_more = if speedup == MAX_SPEEDUP { " or more" } else { "" };
        findings.push(format!(
            "Input-bound: {starved} of {} trainers. Pid {pid} waits {percent:.0}% of its time, and \
             would run {speedup:.1} times as fast{or_more} if it never did.",
            feed.trainers.len(),
        ));
        findings.push(remedy(feed, rates, speedup));
    }
    if let stalled @ 1.. = workers_in(feed, WorkerState::Stalled) {
        findings.push(format!(
            "Stalled workers: {stalled}. They are stopped, or stuck in a sample, which their job's \
             log names."
        ));
    }
    findings
}

/// What limits a feed whose neediest trainer could go `speedup` times as fast.
fn remedy(feed: &FeedStatus, rates: &FeedRates, speedup: f64) -> String {
    let (workers, cpus, work) = (feed.workers.len() as f64, f64::from(feed.cpus), rates.work);
    if feed.workers.is_empty() {
        return "The feed has no workers, so trainers prepare samples between their steps. Set \
                num_workers."
            .into();
    }
    if rates.prepared == 0.0 {
        return "No sample was finished in that time: the workers are starting, or stuck.".into();
    }
    let on_cpu = work.cpu_seconds + work.collate_seconds;
    let working = on_cpu + work.blocked_seconds;
    let cost = format!(
        "A sample takes {:.2} ms of CPU and is blocked for {:.2} ms.",
        1e3 * ratio(on_cpu, rates.prepared),
        1e3 * ratio(work.blocked_seconds, rates.prepared)
    );
    let useful = feed.useful_workers.map_or(f64::INFINITY, f64::round);
    if work.busy_seconds < FULLY_BUSY * workers.min(useful) {
        return format!(
            "{cost} The workers are often idle, so more would gain nothing. The time goes into \
             beginning passes, or into building batches in the trainer."
        );
    }
    let gain = speedup.min(useful / workers);
    if gain < WORTHWHILE || ratio(working, work.busy_seconds) < 1.0 - CROWDED {
        let lend = match feed.name.is_empty() {
            true => "",
            false => "`potluck lend` after setting POTLUCK_ENDPOINT, or with ",
        };
        return format!(
            "{cost} The {cpus} CPUs are full, so more workers here would gain nothing. Make \
             samples cheaper, or add other hosts' cores with {lend}potluck.DataLoader's \
             executor=\"ray\"."
        );
    }
    let wanted = (workers * gain).ceil();
    format!(
        "{cost} More workers would help: {wanted} in place of {workers}, over all trainers' \
         num_workers, would be up to {gain:.1} times as fast."
    )
}

#[cfg(test)]
mod tests {
    use potluck_hub::protocol::{TrainerStatus, WorkDone, WorkerStatus};

    use super::*;
    use crate::rates::TrainerRates;

    /// One trainer on 8 CPUs. The workers' seconds are those of one second, for 100 samples.
    fn advice(waiting: f64, workers: usize, [cpu, blocked, busy]: [f64; 3]) -> String {
        let worker = WorkerStatus { pid: 2, trainer_pid: None, state: WorkerState::Busy };
        let feed = FeedStatus {
            cpus: 8,
            useful_workers: (cpu > 0.0).then(|| 8.0 * (cpu + blocked) / cpu),
            trainers: vec![TrainerStatus::default()],
            workers: vec![worker; workers],
            ..FeedStatus::default()
        };
        let work = WorkDone {
            cpu_seconds: cpu,
            blocked_seconds: blocked,
            busy_seconds: busy,
            collate_seconds: 0.0,
        };
        let trainers = vec![Some(TrainerRates { samples: 100.0, waiting })];
        findings(&feed, &FeedRates { prepared: 100.0, work, trainers, ..FeedRates::default() })
            .join(" ")
    }

    #[test]
    fn each_limit_gets_its_own_advice() {
        for (waiting, workers, work, expected) in [
            (0.02, 2, [2.0, 0.0, 2.0], "Not input-bound"),
            (0.5, 0, [0.5, 0.0, 0.5], "Set num_workers"),
            (0.5, 2, [2.0, 0.0, 2.0], "4 in place of 2"),
            // Eight CPUs allow no more than four times as much.
            (0.95, 2, [2.0, 0.0, 2.0], "8 in place of 2"),
            (0.75, 8, [0.8, 7.2, 8.0], "32 in place of 8"),
            (0.5, 8, [7.9, 0.0, 8.0], "CPUs are full"),
            (0.5, 32, [7.9, 0.0, 8.0], "CPUs are full"),
            // Other programs have the CPUs.
            (0.5, 2, [1.0, 0.0, 2.0], "CPUs are full"),
            (0.5, 4, [0.5, 0.0, 0.5], "often idle"),
            (1.0, 1, [0.0, 1.0, 1.0], "10.0 times as fast or more"),
        ] {
            let advice = advice(waiting, workers, work);
            assert!(advice.contains(expected), "{expected:?} is not in {advice:?}");
        }
    }
}
