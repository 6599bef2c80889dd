//! Chooses the packs that give way to a new entry in a full cache. It does no I/O.
//!
//! A full cache mostly keeps what it has, because under shuffled epochs the least recently used
//! entry is the one that is about to be read. Two kinds of pack give way:
//!
//! - Those that a whole [period](crate::period) has not used.
//! - Those of a larger function that does not fit anyway. It loses no more hits than the smaller
//!   one gains, and so a validation set gets its place beside a training set that overflows.

use crate::SECOND;
use crate::usage::{FunctionUsage, PackUsage, Usage};

/// A validation set may be read only every few epochs. So the functions that fit, and that were
/// used within this time, keep up to a third of the cache although they are idle.
const SPARED_FOR: u64 = 24 * 3600 * SECOND;
const SPARED_SHARE: u64 = 3;

pub struct Request {
    pub function: u128,
    /// The bytes that must be freed.
    pub shortfall: u64,
    pub limit: u64,
    pub idle_before: u64,
    pub now: u64,
}

/// The packs to delete, or `None` if those that may give way would not free enough.
pub fn choose<'a>(usage: &'a Usage, request: &Request) -> Option<Vec<&'a PackUsage>> {
    enough_of(idle_packs(usage, request), request.shortfall)
        .or_else(|| enough_of(surplus_packs(usage, request), request.shortfall))
}

/// As few of the least recently used packs as free `shortfall` bytes.
pub fn enough_of(mut packs: Vec<&PackUsage>, shortfall: u64) -> Option<Vec<&PackUsage>> {
    packs.sort_by_key(|pack| (pack.last_used, pack.name.number));
    let mut freed = 0u64;
    let last = packs.iter().position(|pack| {
        freed = freed.saturating_add(pack.bytes);
        freed >= shortfall
    })?;
    packs.truncate(last + 1);
    Some(packs)
}

fn idle_packs<'a>(usage: &'a Usage, request: &Request) -> Vec<&'a PackUsage> {
    let mut functions: Vec<_> = usage.functions.iter().collect();
    functions.sort_by_key(|function| std::cmp::Reverse(function.last_used()));
    let mut spare_room = request.limit / SPARED_SHARE;
    functions.retain(|function| {
        let is_spared = function.digest != request.function
            && !function.overflows
            && function.bytes <= spare_room
            && function.last_used().saturating_add(SPARED_FOR) > request.now;
        spare_room -= if is_spared { function.bytes } else { 0 };
        !is_spared
    });
    let packs = functions.into_iter().flat_map(|function| &function.packs);
    packs.filter(|pack| pack.last_used < request.idle_before).collect()
}

/// The packs that the largest function that does not fit could lose, and still be larger than the
/// function that asks for room.
fn surplus_packs<'a>(usage: &'a Usage, request: &Request) -> Vec<&'a PackUsage> {
    let is_own = |function: &&FunctionUsage| function.digest == request.function;
    let own = usage.functions.iter().find(is_own).map_or(0, |function| function.bytes);
    let others = usage.functions.iter().filter(|function| function.overflows && !is_own(function));
    let Some(largest) = others.max_by_key(|function| function.bytes) else { return Vec::new() };
    // The bytes that one function loses go to the other, so half the difference makes them equal.
    let mut surplus = largest.bytes.saturating_sub(own) / 2;
    let is_surplus =
        |pack: &&PackUsage| surplus.checked_sub(pack.bytes).map(|it| surplus = it).is_some();
    largest.packs.iter().filter(is_surplus).collect()
}
