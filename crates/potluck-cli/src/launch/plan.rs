//! What this host runs. A mistake in the options is reported on every host, so that none waits.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use potluck_cluster::rendezvous::format_endpoint;
use potluck_cluster::{Cluster, Environment, Resolver, TRAIN_HOSTS, limits};
use potluck_core::{Error, Result};

use super::options::Options;
use super::{endpoint, ports};

/// torchrun, inside a module that turns its exit status into the script's.
const TORCHRUN: [&str; 3] = ["-m", "potluck._commands.exit_status", "torch.distributed.run"];

#[derive(Default)]
pub struct Plan {
    pub summary: String,
    /// The host names that must resolve before the command starts.
    pub names: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    /// The arguments of the Python interpreter.
    pub arguments: Vec<OsString>,
}

/// What this host does in the job.
struct HostRole<'a> {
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
        // The choice is passed on as a variable, so that the script finds the same leader.
        if let Some(hosts) = &options.train_hosts {
            environment = environment.with(TRAIN_HOSTS, hosts);
            plan.variables.push((TRAIN_HOSTS, hosts.clone()));
        }
        let resolver = Resolver::detect_in(&environment);
        let cluster = resolver.resolve_in(&environment)?;
        let role = HostRole::in_cluster(&cluster, environment.get("PET_RDZV_ENDPOINT").is_some())?;
        plan.summary = format!("{}: {}", resolver.source.name(), role.describe());
        if role.trainers + role.lenders > 1 {
            plan.names =
                [Some(role.leader), role.name].iter().flatten().map(|&it| it.into()).collect();
        }

        let has_lenders = role.lenders > 0;
        if has_lenders && options.lend.is_none() {
            return Err(Error::invalid(
                "not every host trains: give the others a dataset with --lend MODULE:FUNCTION, \
                 or change --train-hosts",
            ));
        }
        let wanted = options.endpoint.as_deref();
        plan.variables.extend(endpoint::variables(wanted, has_lenders, role.leader, &environment)?);
        match &options.lend {
            Some(function) if !role.trains => plan.lend(function, options, &environment),
            _ => plan.train(&role, options, &environment)?,
        }
        Ok(plan)
    }

    fn train(
        &mut self,
        role: &HostRole,
        options: &Options,
        environment: &Environment,
    ) -> Result<()> {
        self.push(&TORCHRUN);
        if role.is_elastic {
            let is_sized = environment.get("PET_NNODES").is_some() && role.lenders == 0;
            self.option("--nnodes", Some(role.trainers).filter(|_| !is_sized));
        } else if role.trainers == 1 && options.master_port.is_none() {
            // torchrun picks a free port, and `localhost` resolves even if the host's name does not.
            self.push(&["--standalone", "--nnodes", "1", "--local-addr", "localhost"]);
        } else {
            // A static rendezvous keeps the scheduler's order, so rank 0 is on the leader.
            self.push(&["--rdzv-backend", "static"]);
            self.option("--nnodes", Some(role.trainers));
            self.option("--node-rank", role.rank);
            let address = format_endpoint(
                role.leader,
                options.master_port.map_or_else(|| ports::for_torchrun(environment), Ok)?,
            );
            self.option("--rdzv-endpoint", Some(address));
        }
        self.option("--nproc-per-node", options.nproc_per_node.as_deref().map(process_count));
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

/// torchrun takes `cpu` to mean all of the machine's, whatever the job's cgroup allows.
fn process_count(text: &str) -> String {
    if text.trim().eq_ignore_ascii_case("cpu") { limits::cpus().to_string() } else { text.into() }
}

impl<'a> HostRole<'a> {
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
        let verb = if self.trains { "trains" } else { "lends" };
        let rank = self.rank.map(|rank| format!(" as node {rank}")).unwrap_or_default();
        format!("{name} {verb}{rank} ({trainers} training, {lenders} lending, led by {leader})")
    }
}
