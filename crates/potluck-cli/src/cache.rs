//! `potluck cache`: lists and clears what `potluck.cache` has stored.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use potluck_cache::{Function, Store, Summary};
use potluck_core::{Error, Result};
use serde_json::json;

/// A listing shows this many digits of a function's digest, and `clear` takes no fewer.
const ID_DIGITS: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// The cache's directory [default: POTLUCK_CACHE_DIR, or ~/.cache/potluck]
    #[arg(long, global = true, value_name = "PATH")]
    directory: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each cached function's entries and their size. This is the default
    List,
    /// Delete entries. Running jobs compute them again
    Clear {
        /// Names or ids from the list. Without any, all entries are deleted
        #[arg(value_name = "FUNCTION")]
        functions: Vec<String>,
    },
}

pub fn run(options: Options) -> Result<String> {
    let directory = options.directory.unwrap_or_else(potluck_cache::default_directory);
    let unusable = |cause: io::Error| {
        Error::invalid(format!("cannot use the cache in {directory:?}: {cause}"))
    };
    let store = Store::open(&directory).map_err(unusable)?;
    let all = store.as_ref().map_or(Ok(Vec::new()), Store::functions).map_err(unusable)?;
    let Some(Action::Clear { functions: names }) = options.action else {
        let summary = Summary::of(&directory).map_err(unusable)?;
        return Ok(if options.json {
            let limit = summary.map_or(potluck_cache::DEFAULT_LIMIT, |summary| summary.limit);
            to_json(&all, json!({"directory": directory.to_string_lossy(), "limit_bytes": limit}))
        } else {
            listing(&directory, &all, summary)
        });
    };
    let chosen = choose(all, &names)?;
    if let Some(store) = store {
        chosen.iter().try_for_each(|function| store.clear(function.digest)).map_err(unusable)?;
    }
    let old_bytes =
        if names.is_empty() { Store::clear_old_formats(&directory).map_err(unusable)? } else { 0 };
    let (entries, bytes) = totals(&chosen);
    Ok(if options.json {
        let all = json!({"directory": directory.to_string_lossy(), "old_format_bytes": old_bytes});
        to_json(&chosen, all)
    } else if old_bytes > 0 {
        let (bytes, old_bytes) = (ByteSize(bytes), ByteSize(old_bytes));
        format!("Deleted {entries} entries, {bytes}, and {old_bytes} in an earlier format.")
    } else {
        format!("Deleted {entries} entries, {}.", ByteSize(bytes))
    })
}

fn choose(mut functions: Vec<Function>, names: &[String]) -> Result<Vec<Function>> {
    let is_called = |function: &Function, name: &str| {
        let name = name.trim();
        let is_id = name.len() >= ID_DIGITS && id(function).starts_with(&name.to_lowercase());
        is_id || function.name == name
    };
    if let Some(name) = names.iter().find(|name| !functions.iter().any(|f| is_called(f, name))) {
        return Err(Error::invalid(format!("no cached function has the name or id {name:?}")));
    }
    functions.retain(|f| names.is_empty() || names.iter().any(|name| is_called(f, name)));
    Ok(functions)
}

fn listing(directory: &Path, functions: &[Function], summary: Option<Summary>) -> String {
    if functions.is_empty() {
        return format!("The cache in {directory:?} is empty.");
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["function", "id", "entries", "size", "last used"]);
    for function in functions {
        let used = SystemTime::UNIX_EPOCH + Duration::from_nanos(function.last_used);
        table.add_row([
            // A name could otherwise carry terminal commands.
            function.name.escape_debug().to_string(),
            id(function)[..ID_DIGITS].to_owned(),
            function.entries.to_string(),
            ByteSize(function.bytes).to_string(),
            format!("{} ago", time(used.elapsed().unwrap_or_default().as_secs_f64())),
        ]);
    }
    for column in table.column_iter_mut().skip(2) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    let bytes = totals(functions).1;
    let state = summary.map(|summary| describe(&Summary { bytes, ..summary }));
    format!("Cache in {directory:?}\n {}\n{}", state.unwrap_or_default(), table.trim_fmt())
}

/// The size, the hits and the time saved, in one line.
pub fn describe(cache: &Summary) -> String {
    format!(
        "{} of {}, {} hits, {} misses, {} saved",
        ByteSize(cache.bytes),
        ByteSize(cache.limit),
        cache.totals.hits,
        cache.totals.misses,
        time(cache.totals.saved_seconds())
    )
}

fn to_json(functions: &[Function], mut all: serde_json::Value) -> String {
    let row = |function: &Function| {
        json!({
            "name": function.name,
            "id": id(function),
            "entries": function.entries,
            "size_bytes": function.bytes,
            "last_used": function.last_used as f64 / 1e9,
        })
    };
    let (entries, bytes) = totals(functions);
    (all["entries"], all["size_bytes"]) = (entries.into(), bytes.into());
    all["functions"] = functions.iter().map(row).collect();
    format!("{all:#}")
}

/// The number of entries, and their bytes.
fn totals(functions: &[Function]) -> (u64, u64) {
    let add = |(entries, bytes): (u64, u64), function: &Function| {
        (entries + function.entries, bytes.saturating_add(function.bytes))
    };
    functions.iter().fold((0, 0), add)
}

fn id(function: &Function) -> String {
    format!("{:032x}", function.digest)
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        120.0..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}
