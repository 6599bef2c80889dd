//! How much of this host the process may use. A scheduler or a container often grants only a part.

use std::path::{Path, PathBuf};

use procfs::ProcessCGroup;
use procfs::process::{MountInfo, Process};

/// The files that limit memory: one of cgroup v1, and two of v2. Past `memory.high` the kernel
/// slows a process down severely, so that counts as a limit too.
const MEMORY_LIMITS: [&str; 3] = ["memory.limit_in_bytes", "memory.max", "memory.high"];

/// The number of CPUs that this thread's affinity and its cgroups' quotas allow, at least 1.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

/// The host's memory, or the lowest limit of this process's cgroup and of those above it.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let folders = memory_cgroups().unwrap_or_default();
    let files = folders.iter().flat_map(|folder| MEMORY_LIMITS.map(|name| folder.join(name)));
    // A file that sets no limit holds the word "max", or a number above any host's memory.
    let limits = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.fold(installed, u64::min)
}

/// The folders of this process's memory cgroup and of its ancestors, as far up as they are mounted.
fn memory_cgroups() -> procfs::ProcResult<Vec<PathBuf>> {
    let process = Process::myself()?;
    let (groups, mounts) = (process.cgroups()?, process.mountinfo()?);
    let mut folders = Vec::new();
    for group in &groups.0 {
        for mount in mounts.iter().filter(|mount| can_limit_memory(mount, group)) {
            // A container mounts only its own part of the hierarchy.
            if let Ok(path) = Path::new(&group.pathname).strip_prefix(&mount.root) {
                folders.extend(path.ancestors().map(|path| mount.mount_point.join(path)));
            }
        }
    }
    Ok(folders)
}

fn can_limit_memory(mount: &MountInfo, group: &ProcessCGroup) -> bool {
    match mount.fs_type.as_str() {
        "cgroup2" => group.hierarchy == 0,
        "cgroup" => {
            mount.super_options.contains_key("memory")
                && group.controllers.iter().any(|controller| controller == "memory")
        }
        _ => false,
    }
}
