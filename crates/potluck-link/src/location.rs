//! Where the jobs of one user on one host meet, if `POTLUCK_DIR` does not say.
//!
//! It is under `/tmp`, and not `XDG_RUNTIME_DIR` or `TMPDIR`: those differ between a login shell,
//! cron and a batch job. But Slurm can give each job a `/tmp` of its own, and then it is under
//! `/var/tmp`.

use std::path::{Path, PathBuf};

use rustix::fs::Access;

/// The runtime directory of this process.
#[derive(Debug)]
pub struct Location {
    pub path: PathBuf,
    /// Why no other job can see it, if that is so, and what to change.
    pub isolation: Option<String>,
}

impl Location {
    pub fn find() -> Self {
        if let Some(path) = std::env::var_os("POTLUCK_DIR").filter(|path| !path.is_empty()) {
            let path = std::path::absolute(&path).unwrap_or_else(|_| path.into());
            return Self { path, isolation: None };
        }
        let name = format!("potluck-{}", rustix::process::geteuid().as_raw());
        let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        let (mounts, job) = (String::from_utf8_lossy(&mounts), std::env::var("SLURM_JOB_ID").ok());
        let is_private = |directory| belongs_to_one_job(&mounts, directory, job.as_deref());
        let path = Path::new("/tmp").join(&name);
        if !is_private("/tmp") {
            return Self { path, isolation: None };
        }
        if !is_private("/var/tmp") && rustix::fs::access("/var/tmp", Access::WRITE_OK).is_ok() {
            // Nodes without a disk may have one `/var/tmp`, and a socket works on one node only.
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            let host = host.trim().replace('/', "-");
            return Self { path: format!("/var/tmp/{name}-{host}").into(), isolation: None };
        }
        let why = "this Slurm job has a /tmp of its own and no /var/tmp in common with others, so \
                   it cannot find other jobs. Set POTLUCK_DIR in each to one directory on the \
                   node's own disk";
        Self { path, isolation: Some(why.into()) }
    }
}

/// Whether what is mounted on `directory` comes from a folder that is named after a job.
fn belongs_to_one_job(mounts: &str, directory: &str, job: Option<&str>) -> bool {
    // The fourth word of a line is the folder, and the fifth is where it is mounted.
    let mut mounts = mounts.lines().rev().map(|line| line.split(' ').skip(3));
    let folder =
        mounts.find_map(|mut words| words.next().filter(|_| words.next() == Some(directory)));
    let Some(folder) = folder else { return false };
    // A shell that Slurm has adopted into a job has no variables, but `job_container/tmpfs` always
    // names its folder `JOB/.JOB`.
    let steps: Vec<_> = folder.split('/').collect();
    let is_number = |step: &str| step.parse::<u64>().is_ok();
    steps.windows(2).any(|pair| is_number(pair[0]) && pair[1].strip_prefix('.') == Some(pair[0]))
        || folder.split(|c: char| !c.is_ascii_digit()).any(|n| is_number(n) && Some(n) == job)
}

#[cfg(test)]
mod tests {
    use super::belongs_to_one_job;

    #[test]
    fn a_mount_is_private_if_its_folder_is_named_after_the_job() {
        for (folder, job, is_private) in [
            ("/", Some("7"), false),
            ("/", Some(""), false),
            ("/scratch/tmp", Some("7"), false),
            ("/scratch17/tmp", Some("7"), false),
            ("/spool/node1/7/.7", None, true),
            ("/spool/node1/7/.7/_tmp", Some("7"), true),
            ("/slurm.7.0/tmp", Some("7"), true),
            ("/slurm.7.0/tmp", None, false),
        ] {
            let mounts =
                format!("1 0 8:1 / /tmp rw - xfs a rw\n2 1 8:1 {folder} /tmp rw - xfs a rw");
            assert_eq!(belongs_to_one_job(&mounts, "/tmp", job), is_private, "{folder}");
            assert!(!belongs_to_one_job(&mounts, "/var/tmp", job));
        }
    }
}
