//! What this host runs. A mistake in the options is reported on every host, so that none waits.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use potluck_cluster::rendezvous::format_endpoint;
use potluck_cluster::{Cluster, Environment, Resolver, TRAIN_HOSTS};
use potluck_core::{Error, Result};

use super::{Options, endpoint};

/// torchrun, inside a module that turns its exit status into the script's.
const TORCHRUN: [&str; 3] = ["-m", "potluck._exit_status", "torch.distributed.run"];
const MASTER_PORT: u16 = 29500;

#[derive(Default)]
pub struct Plan {
    pub summary: String,
    /// The names that must resolve first.
    pub names: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    /// For Python.
    pub arguments: Vec<OsString>,
}

/// This host's place in the job.
struct Place<'a> {
    leader: &'a str,
    name: Option<&'a str>,
    trains: bool,
    /// Its position among the training hosts, unless torchrun is to choose that.
    rank: Option<usize>,
    trainers: usize,
    lenders: usize,
    /// Whether the job has a rendezvous already, which torchrun reads for itself.
    is_elastic: bool,
}

impl Plan {
    pub fn new(options: &Options, environment: &Environment) -> Result<Self> {
        if environment.get("TORCHELASTIC_RUN_ID").is_some() {
            return Err(Error::invalid("launch starts torchrun itself, and cannot run inside it"));
        }
        let mut plan = Self::default();
        let mut environment = environment.clone();
        // As a variable, so that the script finds the same leader.
        if let Some(hosts) = &options.train_hosts {
            environment = environment.with(TRAIN_HOSTS, hosts);
            plan.variables.push((TRAIN_HOSTS, hosts.clone()));
        }
        let resolver = Resolver::detect_in(&environment);
        let cluster = resolver.resolve_in(&environment)?;
        let place = Place::in_cluster(&cluster, environment.get("PET_RDZV_ENDPOINT").is_some())?;
        plan.summary = format!("{}: {}", resolver.source.name(), place.describe());
        if place.trainers + place.lenders > 1 {
            plan.names =
                [Some(place.leader), place.name].iter().flatten().map(|&it| it.into()).collect();
        }

        let has_lenders = place.lenders > 0;
        if has_lenders && options.lend.is_none() {
            return Err(Error::invalid(
                "not every host trains: give the others a dataset with --lend MODULE:FUNCTION, \
                 or change --train-hosts",
            ));
        }
        let wanted = options.endpoint.as_deref();
        let endpoint = endpoint::choose(wanted, has_lenders, place.leader, &environment)?;
        plan.variables.extend(endpoint.map(|endpoint| (endpoint::VARIABLE, endpoint)));
        match &options.lend {
            Some(function) if !place.trains => plan.lend(function, options, &environment),
            _ => plan.train(&place, options, &environment)?,
        }
        Ok(plan)
    }

    fn train(&mut self, place: &Place, options: &Options, environment: &Environment) -> Result<()> {
        self.push(&TORCHRUN);
        if place.is_elastic {
            let is_sized = environment.get("PET_NNODES").is_some() && place.lenders == 0;
            self.option("--nnodes", Some(place.trainers).filter(|_| !is_sized));
        } else if place.trainers == 1 && options.master_port.is_none() {
            // A free port, and a name that resolves even if the host's own does not.
            self.push(&["--standalone", "--nnodes", "1", "--local-addr", "localhost"]);
        } else {
            // Static, so that ranks follow the scheduler's order and rank 0 is on the leader.
            self.push(&["--rdzv-backend", "static"]);
            self.option("--nnodes", Some(place.trainers));
            self.option("--node-rank", place.rank);
            let address = format_endpoint(
                place.leader,
                options.master_port.map_or_else(|| master_port(environment), Ok)?,
            );
            self.option("--rdzv-endpoint", Some(address));
        }
        self.option("--nproc-per-node", options.nproc_per_node.as_ref());
        self.option("--max-restarts", options.max_restarts);
        // Without `--`, torchrun refuses a script's option that is a prefix of two of its own.
        self.push(if options.module { &["--module", "--"] } else { &["--"] });
        self.arguments.extend(options.script.iter().cloned());
        Ok(())
    }

    fn lend(&mut self, function: &str, options: &Options, environment: &Environment) {
        self.push(&["-m", "potluck", "lend", function]);
        self.option("--workers", options.workers);
        // The script imports the modules beside it, and the lender must find the same ones.
        let folder = options.script.first().and_then(|script| Path::new(script).parent()?.to_str());
        if let Some(folder) = folder.filter(|folder| !folder.is_empty() && !options.module) {
            let paths: Vec<_> = [folder].into_iter().chain(environment.get("PYTHONPATH")).collect();
            self.variables.push(("PYTHONPATH", paths.join(":")));
        }
    }

    fn push(&mut self, words: &[&str]) {
        self.arguments.extend(words.iter().map(Into::into));
    }

    fn option(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.push(&[name, &value.to_string()]);
        }
    }

    /// A line that a shell runs to the same effect.
    pub fn as_shell(&self, python: &OsStr) -> String {
        // Only a NUL cannot be quoted, and no argument or variable holds one.
        let quote = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
        let variables =
            self.variables.iter().map(|(name, value)| format!("{name}={}", quote(value)));
        let words = [python].into_iter().chain(self.arguments.iter().map(OsString::as_os_str));
        let words = words.map(|word| quote(&word.to_string_lossy()));
        variables.chain(words).collect::<Vec<_>>().join(" ")
    }
}

fn master_port(environment: &Environment) -> Result<u16> {
    for name in ["PET_MASTER_PORT", "MASTER_PORT"] {
        if let Some(text) = environment.get(name) {
            let port = text.parse().ok().filter(|&port| port > 0);
            return port.ok_or_else(|| Error::invalid(format!("{name} is {text:?}, not a port")));
        }
    }
    Ok(MASTER_PORT)
}

impl<'a> Place<'a> {
    fn in_cluster(cluster: &'a Cluster, is_elastic: bool) -> Result<Self> {
        let (leader, read_from) = (cluster.leader()?, cluster.read_from.join(", "));
        if cluster.several_per_host {
            return Err(Error::invalid(format!(
                "launch must run once on each host, but the job in {read_from} has several tasks \
                 on one; start one for each host (srun --ntasks-per-node=1), and pass \
                 --nproc-per-node"
            )));
        }
        let all = cluster.hosts.len() + cluster.unnamed_hosts;
        let lenders_among =
            |count| cluster.hosts.iter().take(count).filter(|host| !host.trains).count();
        let lenders = lenders_among(all);
        let at = cluster.this_host.filter(|&at| at < all);
        if at.is_none() && (lenders > 0 || !is_elastic) {
            return Err(Error::invalid(format!("this host is not among those in {read_from}")));
        }
        let host = at.and_then(|at| cluster.hosts.get(at));
        let trains = host.is_none_or(|host| host.trains);
        Ok(Self {
            leader,
            name: host.map(|host| host.name.as_str()),
            trains,
            rank: at.filter(|_| trains && !is_elastic).map(|at| at - lenders_among(at)),
            trainers: all - lenders,
            lenders,
            is_elastic,
        })
    }

    fn describe(&self) -> String {
        let Self { leader, trainers, lenders, .. } = self;
        let name = self.name.unwrap_or("this host");
        let role = if self.trains { "trains" } else { "lends" };
        let rank = self.rank.map(|rank| format!(" as node {rank}")).unwrap_or_default();
        format!("{name} {role}{rank} ({trainers} training, {lenders} lending, led by {leader})")
    }
}
