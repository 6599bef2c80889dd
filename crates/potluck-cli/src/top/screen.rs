//! What `potluck top` shows. No line is wider than 80 columns.

use std::time::Duration;

use bytesize::ByteSize;
use potluck_hub::protocol::{FeedStatus, TrainerStatus, WorkerState};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span, Text};

use crate::cache::describe;
use crate::rates::{FeedRates, INPUT_BOUND, TrainerRates, ratio};
use crate::snapshot::{Snapshot, short, unshared_title, workers_in};

const BAR_CELLS: usize = 14;

/// `earlier` is oldest first. `scroll` is cut back to what there is to scroll.
pub fn draw(frame: &mut Frame, now: &Snapshot, earlier: &[&Snapshot], scroll: &mut usize) {
    let mut lines = Vec::new();
    for feed in now.all_feeds() {
        let rates = earlier.iter().find_map(|earlier| FeedRates::of(feed, now, earlier));
        lines.extend(feed_lines(feed, rates.as_ref()));
        lines.push(Line::default());
    }
    lines.extend(model_lines(now, earlier));
    lines.extend(now.complaints().map(|complaint| complaint.yellow().into()));
    if lines.is_empty() {
        lines.push("No feeds are running.".into());
    }
    lines.extend(now.cache.map(|cache| Line::from(format!("Cache  {}", describe(&cache)))));

    let areas = [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)];
    let [header, body, footer] = frame.area().layout(&Layout::vertical(areas));
    let hidden = lines.len().saturating_sub(body.height.into());
    *scroll = hidden.min(*scroll);
    let keys = match hidden - *scroll {
        0 if hidden == 0 => " q quit".into(),
        below => format!(" q quit   ↑↓ PgUp PgDn scroll   {scroll} lines above, {below} below"),
    };
    frame.render_widget(Line::from(summary(now)).reversed(), header);
    frame.render_widget(Text::from_iter(lines.into_iter().skip(*scroll)), body);
    frame.render_widget(Line::from(keys).dim(), footer);
}

fn summary(now: &Snapshot) -> String {
    let trainers: usize = now.all_feeds().map(|feed| feed.trainers.len()).sum();
    let saved = now.feeds.iter().map(|feed| feed.cpu_seconds_saved).sum();
    let (feeds, models, saved) = (now.feeds.len(), now.models.len(), time(saved));
    format!(
        " potluck top   feeds {feeds}   trainers {trainers}   models {models}   CPU saved {saved}"
    )
}

fn feed_lines(feed: &FeedStatus, rates: Option<&FeedRates>) -> Vec<Line<'static>> {
    let title = format!("Feed {}", short(&feed.name)).bold();
    let identity = format!(
        "  {}, order {}, hub {}",
        feed.pipeline.fingerprint.escape_debug(),
        feed.order.escape_debug(),
        feed.hub_pid
    );
    let (title, identity) = match feed.name.is_empty() {
        true => (unshared_title(feed).bold(), format!("  pid {}", feed.hub_pid)),
        false => (title, identity),
    };
    let samples = format!(
        "  samples  {}/s delivered, {}/s prepared, each used {:.2}×, CPU saved {}",
        or_dash(rates.map(|rates| number(rates.delivered))),
        or_dash(rates.map(|rates| number(rates.prepared))),
        feed.delivered_per_prepared.unwrap_or_default(),
        time(feed.cpu_seconds_saved),
    );
    let workers = format!(
        "  workers  {} ({} busy, {} stalled), using {} of {} CPUs, {} restarts",
        feed.workers.len(),
        workers_in(feed, WorkerState::Busy),
        workers_in(feed, WorkerState::Stalled),
        or_dash(rates.map(|rates| format!("{:.1}", rates.work.cpu_seconds))),
        feed.cpus,
        feed.worker_restarts,
    );
    let window = format!(
        "  window   {} {} of {}",
        bar(ratio(feed.window_bytes as f64, feed.window_limit as f64)),
        ByteSize(feed.window_bytes),
        ByteSize(feed.window_limit)
    );
    let columns = "  trainer  workers  pass  progress                    samples/s  waiting  hits";
    let mut lines = vec![Line::from(vec![title, identity.dim()])];
    lines.extend([samples, workers, window].map(Line::from));
    lines.push(columns.dim().into());
    for (at, trainer) in feed.trainers.iter().enumerate() {
        lines.push(trainer_line(trainer, rates.and_then(|rates| rates.trainers[at])));
    }
    lines
}

fn trainer_line(trainer: &TrainerStatus, rates: Option<TrainerRates>) -> Line<'static> {
    let (pass, batches) = (trainer.activity.pass, trainer.activity.batches as f64);
    let progress = match trainer.activity.pass_batches.map(|all| all as f64) {
        Some(all) => format!("{} {}/{}", bar(ratio(batches, all)), number(batches), number(all)),
        None => format!("batch {}", number(batches)),
    };
    let rate = or_dash(rates.map(|rates| number(rates.samples)));
    let waiting = or_dash(rates.map(|rates| percent(rates.waiting)));
    let is_starved = rates.is_some_and(|rates| rates.waiting >= INPUT_BOUND);
    let hits = percent(ratio(trainer.hits as f64, trainer.delivered as f64));
    Line::from(vec![
        format!("{:>9}{:>9}{pass:>6}  {progress:<28}{rate:>9}", trainer.pid, trainer.workers)
            .into(),
        Span::styled(
            format!("{waiting:>9}"),
            if is_starved { Style::new().yellow() } else { Style::new() },
        ),
        format!("{hits:>6}").into(),
    ])
}

fn model_lines(now: &Snapshot, earlier: &[&Snapshot]) -> Vec<Line<'static>> {
    let row = |[name, callers, rate, batch, queued, p50, p99]: [&str; 7]| {
        format!("{name:<27}{callers:>8}{rate:>8}{batch:>7}{queued:>8}{p50:>10}{p99:>10}")
    };
    let columns = ["Models", "callers", "rows/s", "batch", "queued", "p50", "p99"];
    let columns = (!now.models.is_empty()).then(|| row(columns).bold().into());
    let models = now.models.iter().map(|model| {
        let rate = earlier.iter().find_map(|earlier| {
            let before = earlier.models.iter().find(|before| before.pid == model.pid)?;
            let seconds = now.at.duration_since(earlier.at).as_secs_f64();
            Some(number(ratio(model.rows as f64 - before.rows as f64, seconds)))
        });
        let latency = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Line::from(row([
            &short(&model.name),
            &model.callers.to_string(),
            &if model.loaded { or_dash(rate) } else { "loading".into() },
            &format!("{:.1}", ratio(model.rows as f64, model.batches as f64)),
            &number(model.queued_rows as f64),
            &format!("{:.1?}", latency(model.p50_seconds)),
            &format!("{:.1?}", latency(model.p99_seconds)),
        ]))
    });
    columns.into_iter().chain(models).collect()
}

fn bar(share: f64) -> String {
    let full = (share.min(1.0) * BAR_CELLS as f64).round() as usize;
    "█".repeat(full) + &"░".repeat(BAR_CELLS - full)
}

/// At most six characters, below 10¹¹.
fn number(value: f64) -> String {
    match value {
        ..1e5 => format!("{value:.0}"),
        1e5..1e8 => format!("{:.0}k", value / 1e3),
        _ => format!("{:.0}M", value / 1e6),
    }
}

fn time(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        120.0..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}
