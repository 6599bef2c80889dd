//! `potluck doctor`: watches for a moment, and says what would make the jobs faster.

mod caching;
mod sharing;
mod supply;

use std::time::Duration;

use potluck_core::Result;

use crate::cache::describe;
use crate::neighbours;
use crate::rates::FeedRates;
use crate::snapshot::{Snapshot, title, unshared_title};

const WIDTH: usize = 80;

#[derive(clap::Args)]
pub struct Options {
    /// How long to watch. Make it several training steps long
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

pub fn report(options: &Options, images: &[String]) -> Result<String> {
    let earlier = Snapshot::take()?;
    if earlier.all_feeds().next().is_some() {
        std::thread::sleep(Duration::from_secs(options.seconds));
    }
    let mut now = Snapshot::take()?;
    now.feeds.retain(|feed| !feed.trainers.is_empty());
    let feeds = now.all_feeds().map(|feed| {
        let rates = FeedRates::of(feed, &now, &earlier);
        let mut findings = match rates.filter(|rates| rates.trainers.iter().any(Option::is_some)) {
            Some(rates) => {
                let mut findings = supply::findings(feed, &rates);
                findings.extend(sharing::within(feed, &rates));
                findings.extend(caching::suggestion(feed, &rates, &now, &earlier));
                findings
            }
            None => vec!["It has only just started. Ask again.".into()],
        };
        findings.extend(neighbours::reasons(feed, &now.feeds));
        let heading = match feed.name.is_empty() {
            true => format!("{} (pid {})", unshared_title(feed), feed.hub_pid),
            false => format!("Feed {}", title(feed)),
        };
        section(&heading, &findings)
    });
    let mut sections: Vec<_> = feeds.chain(now.complaints()).collect();
    if sections.is_empty() {
        sections.push("No feeds are running.".into());
    }
    sections.extend(now.cache.map(|cache| format!("Cache\n- {}.", describe(&cache))));
    sections.extend((!images.is_empty()).then(|| section("Images", images)));
    Ok(sections.join("\n\n"))
}

fn section(heading: &str, findings: &[String]) -> String {
    let item = textwrap::Options::new(WIDTH).initial_indent("- ").subsequent_indent("  ");
    let items = findings.iter().map(|text| textwrap::fill(text, item.clone().break_words(false)));
    format!("{heading}\n{}", items.collect::<Vec<_>>().join("\n"))
}
