//! Finds out which packs of a full cache are no longer read. It does no I/O.
//!
//! A full cache keeps what it has and refuses more, because under shuffled epochs the least
//! recently used entry is the one that is about to be read. What it must notice is that some
//! packs are no longer read at all. No span of time says so, since an epoch takes a second or a
//! day. So it watches a *period*, which ends when both of these hold:
//!
//! - A refused key was asked for again, a good while after. So the work repeats, and a pass in a fixed
//!   order has come round to every entry that it uses.
//! - For a long while, no hit was in a pack that this period had not yet seen in use. Under a
//!   shuffle such hits keep coming for as long as there are such packs to hit.
//!
//! The packs that were not used in the whole period are then idle. "Long" is counted in refused
//! bytes: half the limit, or [`PATIENCE`] refusals if that is sooner.

const PATIENCE: u64 = 128;
/// The refused keys that are remembered. Each level keeps its keys twice as long as the one
/// before, so some key is kept for a whole epoch, however long that is. The last level has the
/// period's first keys.
const LEVELS: usize = 28;
const WIDTH: usize = 4;
/// The unit of [`Period::clock`]: a span of this many is long.
const LONG: u64 = PATIENCE * 16;

pub const PERIOD_WORDS: usize = 6 + LEVELS * WIDTH;

/// Processes update this without a lock. A lost update only moves the end of a period a little.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Period {
    /// When the period began, or zero if the cache has never been full.
    pub began: u64,
    refusals: u64,
    /// It advances with each refusal, by the share of "long" that the refusal is.
    clock: u64,
    /// The clock when a pack was last used for the first time in this period.
    last_first_use: u64,
    has_repeat: bool,
    /// Whether the period began in an epoch that could have no hits.
    is_first: bool,
    /// Half of a key's hash, and half of the clock when it was refused.
    remembered: [u64; LEVELS * WIDTH],
}

impl Period {
    fn beginning_at(began: u64) -> Self {
        Self { began, ..Self::from_words([0; PERIOD_WORDS]) }
    }

    /// The period that begins as the cache fills up, or as a new function enters a full one.
    pub fn first_at(began: u64) -> Self {
        Self { is_first: true, ..Self::beginning_at(began) }
    }

    /// Notes a hit in a pack that was last used before the period began.
    pub fn note_first_use(&mut self) {
        self.last_first_use = self.clock;
    }

    /// Notes that an entry of `cost` bytes found no room. If that ends the period, this returns
    /// the time before which a pack's last use makes it idle.
    pub fn note_refusal(&mut self, hash: u64, cost: u64, limit: u64, now: u64) -> Option<u64> {
        if self.began == 0 || self.began > now {
            *self = Self::first_at(now);
        }
        let share = cost.saturating_mul(2 * LONG) / limit.max(1);
        self.clock = self.clock.wrapping_add(share.clamp(LONG / PATIENCE, LONG));
        let (tag, clock) = (hash >> 32 | 1, self.clock as u32);
        let is_repeat = self.remembered.iter().any(|&earlier| {
            earlier >> 32 == tag && u64::from(clock.wrapping_sub(earlier as u32)) >= LONG / 4
        });
        if is_repeat && !self.has_repeat && self.is_first {
            // The epoch that fills the cache can have no hits, so the wait for one begins now.
            self.last_first_use = self.clock;
        }
        self.has_repeat |= is_repeat;
        let level = (self.refusals / WIDTH as u64).trailing_zeros() as usize;
        let place = level.min(LEVELS - 1) * WIDTH + self.refusals as usize % WIDTH;
        self.remembered[place] = tag << 32 | u64::from(clock);
        self.refusals = self.refusals.wrapping_add(1);
        let is_over = self.has_repeat && self.clock.abs_diff(self.last_first_use) >= LONG;
        is_over.then(|| std::mem::replace(self, Self::beginning_at(now)).began)
    }

    pub fn from_words(words: [u64; PERIOD_WORDS]) -> Self {
        let [began, refusals, clock, last_first_use, has_repeat, is_first, remembered @ ..] = words;
        let (has_repeat, is_first) = (has_repeat != 0, is_first != 0);
        Self { began, refusals, clock, last_first_use, has_repeat, is_first, remembered }
    }

    pub fn words(&self) -> Vec<u64> {
        let Self { began, refusals, clock, last_first_use, has_repeat, is_first, remembered } =
            *self;
        let counters = [began, refusals, clock, last_first_use, has_repeat.into(), is_first.into()];
        [&counters[..], &remembered].concat()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_second_shuffled_epoch_finds_no_entry_idle() {
        const HELD: u64 = 300;
        for seed in 0..500 {
            let mut random = StdRng::seed_from_u64(seed);
            let mut period = Period::from_words([0; PERIOD_WORDS]);
            let mut requests = Vec::new();
            for _ in 0..HELD {
                let refused = random.random();
                assert_eq!(period.note_refusal(refused, 1, HELD, 1), None);
                requests.extend([Some(refused), None]);
            }
            requests.shuffle(&mut random);
            for request in requests {
                match request {
                    Some(key) => assert_eq!(period.note_refusal(key, 1, HELD, 1), None, "{seed}"),
                    None => period.note_first_use(),
                }
            }
        }
    }
}
