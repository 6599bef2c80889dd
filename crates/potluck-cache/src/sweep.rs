//! Counts what is on disk, evicts idle entries, and removes what dead writers left.
//!
//! Any number of sweeps and writers may run at once. A sweep reads the ledger's total before it
//! looks at the disk, and a writer creates its temporary file before it adds to that total. So a
//! sweep finds every entry that the total includes, under one name or the other, and what it
//! writes back stays an upper bound however late it is written.

use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FlockOperation, OFlags};

use crate::directory::{
    self, BLOCK, NAME_BYTES, Root, disk_size, entry_name, folder_name, last_used,
};
use crate::ledger::{Ledger, Word};
use crate::{Key, SECOND, now};

/// Sweeps that nothing calls for take at most one part in this many of one core.
const REST_PER_SWEEP: u64 = 100;
/// A sweep's count stands if it is too high by at most one part in this many.
const TOLERATED_EXCESS: u64 = 32;
/// If a sweep's process dies or is stopped, another sweeps after this long.
const TAKEOVER: u64 = 30 * SECOND;
const MAX_REST: u64 = 3600 * SECOND;

pub fn is_due(next_sweep: u64) -> bool {
    let now = now();
    // A time that is too far ahead comes from damage, or from a clock that was set back.
    next_sweep <= now || next_sweep > now + MAX_REST
}

/// Counts the ledger's size afresh. While more than `target` bytes are in use, it evicts the
/// entries that were last used before `idle_before`, the oldest first.
pub fn sweep(root: &Root, ledger: &Ledger, target: u64, idle_before: u64) -> io::Result<()> {
    let began = now();
    ledger.set(Word::NextSweep, began + TAKEOVER)?;
    let before = ledger.read()?;
    let mut size = count_outside_folders(root)?;
    let mut idle = Vec::new();
    for function in root.functions()? {
        let folder = folder_name(function);
        if rustix::fs::unlinkat(&root.0, &folder, AtFlags::REMOVEDIR).is_ok() {
            continue;
        }
        let Ok(own) = std::fs::metadata(root.path(&folder)) else { continue };
        let mut reserved = BLOCK;
        for (name, found) in root.list(&folder).into_iter().flatten() {
            reserved += NAME_BYTES;
            size = size.saturating_add(disk_size(found.len()));
            if let Some(arguments) = directory::parse_digest(&name)
                && last_used(&found) < idle_before
            {
                idle.push((last_used(&found), Key { function, arguments }, disk_size(found.len())));
            }
        }
        // A folder that grew in pieces takes blocks beyond its length, which list those pieces.
        let taken = disk_size(own.len().max(own.blocks().saturating_mul(512)));
        // A folder grows by whole blocks, so what its names reserved must stay for the next growth.
        size = size.saturating_add(taken.max(reserved));
    }
    idle.sort_unstable_by_key(|&(last_used, ..)| std::cmp::Reverse(last_used));
    while size > target
        && let Some((_, key, cost)) = idle.pop()
    {
        if root.remove(&entry_name(key)).is_ok() {
            size = size.saturating_sub(cost);
        }
    }
    ledger.set(Word::Correction, size.wrapping_sub(before.totals().written_bytes))?;
    if idle.is_empty() && ledger.get(Word::IdleBefore) == idle_before {
        ledger.set(Word::IdleBefore, 0)?;
    }
    // What was written meanwhile may now count twice. If that is much, the cache would refuse
    // entries that it has room for, so the next writer sweeps again.
    let meanwhile =
        ledger.read()?.totals().written_bytes.wrapping_sub(before.totals().written_bytes);
    if meanwhile > size / TOLERATED_EXCESS {
        return ledger.set(Word::NextSweep, 0);
    }
    let rest = now().saturating_sub(began).saturating_mul(REST_PER_SWEEP);
    ledger.set(Word::NextSweep, now() + rest.min(MAX_REST))
}

/// The bytes of the two top folders, the ledger, and the entries that are being written.
fn count_outside_folders(root: &Root) -> io::Result<u64> {
    let mut size = 2 * BLOCK;
    for (name, found) in root.list("")?.filter(|(_, found)| found.is_file()) {
        let Some(cost) = directory::temporary_cost(&name) else {
            size = size.saturating_add(disk_size(found.len()));
            continue;
        };
        // A writer locks its file before it writes, so an empty one may not be locked yet.
        let is_begun = found.len() > 0 || last_used(&found).saturating_add(TAKEOVER) < now();
        let is_unlocked = || {
            root.open_file(&name, OFlags::RDWR).is_ok_and(|file| {
                rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive).is_ok()
            })
        };
        if !(is_begun && is_unlocked() && root.remove(&name).is_ok()) {
            size = size.saturating_add(cost);
        }
    }
    Ok(size)
}
