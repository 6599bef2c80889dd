//! Writes `tracing` events to the file that `POTLUCK_LOG` names. Without that variable no
//! subscriber is installed, and an event costs one comparison.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tracing_subscriber::filter::{LevelFilter, dynamic_filter_fn};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{self, format::Writer, writer::OptionalWriter};
use tracing_subscriber::prelude::*;

/// The absolute path, which is passed on to servers because they work in another directory.
pub(crate) static PATH: OnceLock<PathBuf> = OnceLock::new();

/// Starts the log if the user asked for one. If the file cannot be opened, that is only reported on
/// standard error, because it must not stop a job.
pub fn start() {
    if let Some(path) = std::env::var_os("POTLUCK_LOG").filter(|path| !path.is_empty())
        && let Err(cause) = std::path::absolute(&path).map_err(Into::into).and_then(install)
    {
        let _ = writeln!(std::io::stderr(), "potluck: no log in {path:?} (POTLUCK_LOG): {cause}");
    }
}

fn install(path: PathBuf) -> Result<(), Box<dyn std::error::Error>> {
    let level = match std::env::var("POTLUCK_LOG_LEVEL").unwrap_or_default().trim() {
        "" => LevelFilter::DEBUG,
        level => level.parse().map_err(|why| format!("POTLUCK_LOG_LEVEL is {level:?}: {why}"))?,
    };
    // Each line opens the file anew, because a server closes all descriptors when it detaches.
    let path = PATH.get_or_init(|| path);
    let open = move || std::fs::File::options().append(true).create(true).mode(0o600).open(path);
    open()?;
    let time_and_pid: fn(&mut Writer<'_>) -> std::fmt::Result =
        |line| SystemTime.format_time(line).and_then(|()| write!(line, " {}", std::process::id()));
    let lines = fmt::layer().with_timer(time_and_pid).with_target(false).log_internal_errors(false);
    // Libraries are left out: their events are many, and may hold a request's token.
    let filter =
        dynamic_filter_fn(|event, _| event.target().starts_with("potluck") && is_fork_safe());
    let lines = lines.with_writer(move || OptionalWriter::from(open().ok()));
    let subscriber = tracing_subscriber::registry().with(lines).with(filter).with(level);
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// The subscriber takes locks. So a child that was forked from a process that had already logged
/// stays silent: one of those locks may be held in it for ever.
fn is_fork_safe() -> bool {
    static FIRST_USER: AtomicU32 = AtomicU32::new(u32::MAX);
    let generation = potluck_shm::generation();
    FIRST_USER.fetch_min(generation, SeqCst) >= generation
}
