//! `potluck cluster`.

use comfy_table::{Table, presets};
use potluck_cluster::{
    Cluster, Environment, Resolver, Source, TASK_PORT, auto_port, detect, rendezvous,
};
use potluck_core::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Print a value for TensorFlow's TF_CONFIG instead of a table
    #[arg(long, conflicts_with = "json")]
    tf_config: bool,
    /// The port of each host's first task
    #[arg(long, default_value_t = TASK_PORT)]
    port: u16,
}

pub fn report(options: &Options) -> Result<String> {
    let resolver = Resolver { port: options.port, ..detect() };
    let cluster = resolver.resolve()?;
    if options.tf_config {
        return Ok(cluster.config.to_json());
    }
    let leader = cluster.leader()?;
    let endpoint = rendezvous::format_endpoint(leader, auto_port(&Environment::current())?);
    if options.json {
        let found = json!({
            "source": resolver.source.name(),
            "read_from": cluster.read_from,
            "leader": leader,
            "endpoint": endpoint,
            "hosts": cluster.hosts,
            "unnamed_hosts": cluster.unnamed_hosts,
            "this_host": cluster.this_host,
            "tf_config": cluster.config,
        });
        return Ok(format!("{found:#}"));
    }
    let found = match resolver.source {
        Source::Local => "No scheduler was found, so the job has this host alone.".into(),
        source => {
            format!("{}, from {}", source.name(), cluster.read_from.join(", ").escape_debug())
        }
    };
    let outside = if cluster.this_host.is_none() { "\nThis host is not among them." } else { "" };
    let table = table(&cluster, leader);
    Ok(format!("{found}\nThe endpoint \"auto\" is {endpoint}.\n{table}{outside}"))
}

fn table(cluster: &Cluster, leader: &str) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["host", "group", "role", ""]);
    for (at, host) in cluster.hosts.iter().enumerate() {
        let notes = [(host.name == leader, "leader"), (cluster.this_host == Some(at), "this host")];
        let notes: Vec<_> = notes.iter().filter(|note| note.0).map(|note| note.1).collect();
        table.add_row([
            host.name.clone(),
            host.group.as_deref().unwrap_or("-").escape_debug().to_string(),
            if host.trains { "trains" } else { "lends" }.into(),
            notes.join(", "),
        ]);
    }
    if cluster.unnamed_hosts > 0 {
        let is_here = cluster.this_host.is_some_and(|at| at >= cluster.hosts.len());
        let unnamed = format!("({} not named)", cluster.unnamed_hosts);
        table.add_row([unnamed.as_str(), "-", "trains", if is_here { "this host" } else { "" }]);
    }
    table.trim_fmt()
}
