//! The platform writes `resourceconfig.json`. The training toolkit, in containers that have it,
//! derives the `SM_*` variables from that file. A variable wins over the file.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use potluck_core::{Error, Result};
use serde::Deserialize;

use crate::environment::{json, within};
use crate::{Cluster, Environment, Host};

const HOSTS: &str = "SM_HOSTS";
const CURRENT_HOST: &str = "SM_CURRENT_HOST";
const GROUPS: &str = "SM_INSTANCE_GROUPS_DICT";
const TRAINING_GROUPS: &str = "SM_DISTRIBUTION_INSTANCE_GROUPS";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct ResourceConfig {
    current_host: String,
    hosts: Vec<String>,
    #[serde(default)]
    instance_groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    #[serde(default)]
    instance_group_name: String,
    hosts: Vec<String>,
}

pub fn is_in(environment: &Environment) -> bool {
    environment.get(HOSTS).is_some() || default_path(environment).is_file()
}

fn default_path(environment: &Environment) -> PathBuf {
    let base = environment.get("SAGEMAKER_BASE_DIR").unwrap_or("/opt/ml");
    Path::new(base).join("input/config/resourceconfig.json")
}

pub fn read(environment: &Environment, port: u16, path: Option<&Path>) -> Result<Cluster> {
    let path = path.map_or_else(|| default_path(environment), Into::into);
    let place = path.display().to_string();
    let file = read_file(&path).map_err(within(&place))?;
    let missing = |name| Error::invalid(format!("{name} is not set, and there is no file {place}"));

    let (mut names, origin) = match (environment.even_if_blank(HOSTS), &file) {
        (Some(_), _) => (environment.json::<Vec<String>>(HOSTS)?.unwrap_or_default(), HOSTS),
        (None, Some(file)) => (file.hosts.clone(), place.as_str()),
        (None, None) => return Err(missing(HOSTS)),
    };
    names.sort();
    names.dedup();
    let current = environment.even_if_blank(CURRENT_HOST);
    let current = current.or(file.as_ref().map(|file| file.current_host.as_str()));
    let current = current.ok_or_else(|| missing(CURRENT_HOST))?;
    let this_host = names.iter().position(|name| name == current);

    let groups: BTreeMap<String, Group> = environment.json(GROUPS)?.unwrap_or_else(|| {
        let groups = file.into_iter().flat_map(|file| file.instance_groups);
        groups.map(|group| (group.instance_group_name.clone(), group)).collect()
    });
    let mut group_of = HashMap::new();
    for (name, group) in &groups {
        group_of.extend(group.hosts.iter().map(|host| (host, name.as_str())));
    }
    let hosts = names.iter().map(|name| Host::new(name, group_of.get(name).copied()));
    let hosts = hosts.collect::<Result<_>>().map_err(within(origin))?;

    let mut cluster = Cluster::of_hosts(&[origin], hosts, this_host, port)?;
    let training: Vec<String> = environment.json(TRAINING_GROUPS)?.unwrap_or_default();
    // The toolkit sets this in a job of one group too, where the groups may not be described.
    if !training.is_empty() && !groups.is_empty() {
        cluster.train_on_names(&training).map_err(within(TRAINING_GROUPS))?;
        cluster.read_from.push(TRAINING_GROUPS.into());
    }
    Ok(cluster)
}

fn read_file(path: &Path) -> Result<Option<ResourceConfig>> {
    if !path.is_file() {
        return Ok(None);
    }
    let mut text = String::new();
    let read =
        File::open(path).and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|why| Error::invalid(why.to_string()))? as u64 > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("larger than {MAX_FILE_BYTES} bytes")));
    }
    json(&text).map(Some)
}
