//! The metrics: their names, meanings and labels. Dashboards depend on the names.

use potluck_core::{Error, Result};
use potluck_hub::protocol::{FeedStatus, WorkerState};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::sync::atomic::AtomicU64;

use crate::snapshot::{Snapshot, workers_in};

type Labels = Vec<(&'static str, String)>;

/// The things of one kind, about which each metric has one value apiece.
struct Subjects<'a, T> {
    registry: &'a mut Registry,
    subjects: Vec<(Labels, &'a T)>,
}

impl<T> Subjects<'_, T> {
    fn counter(&mut self, name: &str, help: &str, value: impl Fn(&T) -> f64) -> &mut Self {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, subject) in &self.subjects {
            family.get_or_create(labels).inc_by(value(subject));
        }
        self.registry.register(name, help, family);
        self
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Fn(&T) -> f64) -> &mut Self {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, subject) in &self.subjects {
            family.get_or_create(labels).set(value(subject));
        }
        self.registry.register(name, help, family);
        self
    }
}

/// A snapshot in the OpenMetrics text format.
pub fn encode(snapshot: &Snapshot) -> Result<String> {
    let mut registry = Registry::with_prefix("potluck");
    feeds(registry.sub_registry_with_prefix("feed"), snapshot);
    trainers(registry.sub_registry_with_prefix("trainer"), snapshot);
    models(registry.sub_registry_with_prefix("model"), snapshot);
    cache(registry.sub_registry_with_prefix("cache"), snapshot);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|cause| Error::internal(format!("cannot write the metrics: {cause}")))?;
    Ok(text)
}

fn labels_of(feed: &FeedStatus) -> Labels {
    let (name, fingerprint) = (feed.name.clone(), feed.pipeline.fingerprint.clone());
    vec![("feed", name), ("order", feed.order.clone()), ("fingerprint", fingerprint)]
}

fn feeds(registry: &mut Registry, snapshot: &Snapshot) {
    let subjects = snapshot.feeds.iter().map(|feed| (labels_of(feed), feed)).collect();
    Subjects { registry, subjects }
        .counter("hits", "Delivered samples that were prepared for another trainer", |f| {
            f.hits as f64
        })
        .counter("misses", "Delivered samples that were prepared for their trainer", |f| {
            f.misses as f64
        })
        .counter("prepared", "Samples prepared", |f| f.prepared as f64)
        .counter("cpu_seconds", "CPU time spent preparing samples", |f| f.work.cpu_seconds)
        .counter("worker_restarts", "Workers that replaced a dead one", |f| {
            f.worker_restarts as f64
        })
        .counter("task_retries", "Tasks that went to another worker", |f| f.task_retries as f64)
        .gauge("window_bytes", "The size of the window", |f| f.window_bytes as f64)
        .gauge("window_limit_bytes", "The most that the window holds", |f| f.window_limit as f64)
        .gauge("cpu_seconds_saved", "CPU time that sharing has saved", |f| f.cpu_seconds_saved)
        .gauge("trainers", "Trainers", |f| f.trainers.len() as f64)
        .gauge("workers", "Workers", |f| f.workers.len() as f64)
        .gauge("stalled_workers", "Workers whose task is overdue", |f| {
            workers_in(f, WorkerState::Stalled) as f64
        });
}

fn trainers(registry: &mut Registry, snapshot: &Snapshot) {
    let subjects = snapshot.feeds.iter().flat_map(|feed| {
        feed.trainers.iter().map(move |trainer| {
            let own = vec![("pid", trainer.pid.to_string()), ("trainer", trainer.id.to_string())];
            ([labels_of(feed), own].concat(), trainer)
        })
    });
    Subjects { registry, subjects: subjects.collect() }
        .counter("samples", "Samples that next() returned", |t| t.activity.samples as f64)
        .counter("waited_seconds", "Time spent in next()", |t| t.activity.waited_seconds)
        .counter("skipped", "Samples substituted or passed over", |t| t.skipped as f64)
        .counter("hub_restarts", "Hubs that replaced a lost one", |t| {
            t.activity.hub_restarts as f64
        });
}

fn models(registry: &mut Registry, snapshot: &Snapshot) {
    let subjects = snapshot
        .models
        .iter()
        .map(|model| (vec![("model", model.name.clone()), ("pid", model.pid.to_string())], model));
    Subjects { registry, subjects: subjects.collect() }
        .counter("calls", "Calls that got their rows", |m| m.calls as f64)
        .counter("failed_calls", "Calls that failed", |m| m.failed_calls as f64)
        .counter("retries", "Attempts that met a full queue", |m| m.retries as f64)
        .counter("batches", "Batches that the model answered", |m| m.batches as f64)
        .counter("rows", "Real rows in those batches", |m| m.rows as f64)
        .gauge("queued_rows", "Rows that wait for the model", |m| m.queued_rows as f64);
}

fn cache(registry: &mut Registry, snapshot: &Snapshot) {
    let subjects = snapshot.cache.iter().map(|cache| (Vec::new(), cache)).collect();
    Subjects { registry, subjects }
        .counter("hits", "Calls that an entry answered", |c| c.totals.hits as f64)
        .counter("misses", "Calls that had to be computed", |c| c.totals.misses as f64)
        .counter("saved_seconds", "What the hits once took to compute", |c| {
            c.totals.saved_seconds()
        })
        .gauge("size_bytes", "The size of all entries", |c| c.bytes as f64)
        .gauge("limit_bytes", "The most that the cache holds", |c| c.limit as f64);
}
