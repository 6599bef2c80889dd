//! Which samples to prepare next, so that one block serves as many trainers as possible.
//!
//! The planner asks who lacks an index, never which index it is. That symmetry is why
//! every trainer's order is uniformly random. No step costs more with a larger dataset.

use fixedbitset::FixedBitSet;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

/// Members are drawn by trying random indices. If fewer than one index in this many is a member,
/// that is too slow, and a list of the members is kept.
const SPARSE: usize = 16;

/// The indices that a pass still lacks.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    lacking: FixedBitSet,
    len: usize,
    /// While the set is sparse, this lists every member, and at most as many indices that were
    /// removed since.
    listed: Option<Vec<u32>>,
}

impl FromIterator<u32> for Needs {
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        Self::from_set(indices.into_iter().map(|index| index as usize).collect())
    }
}

impl Needs {
    /// Index `i` is lacking if bit `i % 8` of byte `i / 8` is set.
    pub fn from_bitmap(bitmap: &[u8]) -> Self {
        let words = bitmap.chunks(size_of::<usize>()).map(|chunk| {
            let mut word = [0; size_of::<usize>()];
            word[..chunk.len()].copy_from_slice(chunk);
            usize::from_le_bytes(word)
        });
        Self::from_set(FixedBitSet::with_capacity_and_blocks(bitmap.len() * 8, words))
    }

    fn from_set(lacking: FixedBitSet) -> Self {
        let mut needs = Self { len: lacking.count_ones(..), lacking, listed: None };
        needs.relist();
        needs
    }

    /// How many indices are lacking.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the pass has claimed everything.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The lacking indices, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.lacking.ones().map(|index| index as u32)
    }

    /// Whether an index is lacking.
    pub fn contains(&self, index: u32) -> bool {
        self.lacking.contains(index as usize)
    }

    /// Removes an index, and says whether it was lacking.
    pub fn remove(&mut self, index: u32) -> bool {
        if !self.contains(index) {
            return false;
        }
        self.lacking.remove(index as usize);
        self.len -= 1;
        self.relist();
        true
    }

    /// Makes an index lacking, as when a claim on it is given up.
    pub fn insert(&mut self, index: u32) {
        if !self.contains(index) {
            self.lacking.grow_and_insert(index as usize);
            self.len += 1;
            if let Some(listed) = &mut self.listed {
                listed.push(index);
            }
            self.relist();
        }
    }

    fn relist(&mut self) {
        match &mut self.listed {
            Some(listed) if listed.len() > 2 * self.len => {
                listed.retain(|index| self.lacking.contains(*index as usize));
                listed.sort_unstable();
                listed.dedup();
            }
            None if self.len * SPARSE < self.lacking.len() => {
                self.listed = Some(self.iter().collect());
            }
            _ => {}
        }
    }

    /// Adds `count` random members to `pool`, with repeats, or all of them if they are few.
    fn sample(&self, count: usize, rng: &mut impl Rng, pool: &mut Vec<u32>) {
        let is_member = |index: &u32| self.contains(*index);
        match &self.listed {
            Some(listed) if self.len <= count => {
                pool.extend(listed.iter().copied().filter(is_member))
            }
            None if self.len <= count => pool.extend(self.iter()),
            listed => {
                let guess = || match listed {
                    Some(listed) => listed[rng.random_range(0..listed.len())],
                    None => rng.random_range(0..self.lacking.len() as u64) as u32,
                };
                pool.extend(std::iter::repeat_with(guess).filter(is_member).take(count));
            }
        }
    }
}

/// Draws up to `rows` distinct indices that `lead` lacks, narrowed to what each of
/// `company` lacks too, in that order of priority, as long as a full block remains.
///
/// Intersecting whole sets would cost time in proportion to the dataset. So this draws some
/// candidate indices at random and keeps those that the others lack too. It draws more only while a
/// trainer is left out. It overlooks an overlap of less than about 3% of a set, which is all the
/// sharing that it can lose.
pub fn draw(lead: &Needs, company: &[&Needs], rows: usize, rng: &mut impl Rng) -> Vec<u32> {
    let company: Vec<_> = company.iter().filter(|needs| needs.len() >= rows).collect();
    // A trainer that began later usually lacks all that an earlier one lacks. So indices from the
    // smallest set are of use to them all.
    let smallest = company.iter().min_by_key(|needs| needs.len()).filter(|s| s.len() < lead.len());
    let mut pool = Vec::new();
    for effort in [2, 6, 32] {
        pool.clear();
        if let Some(smallest) = smallest {
            smallest.sample(effort * rows, rng, &mut pool);
            pool.retain(|index| lead.contains(*index));
        }
        lead.sample(effort * rows, rng, &mut pool);
        pool.sort_unstable();
        pool.dedup();
        let mut serves_all = pool.len() >= rows;
        for other in &company {
            let common: Vec<_> = pool.iter().copied().filter(|i| other.contains(*i)).collect();
            if common.len() >= rows {
                pool = common;
            } else {
                serves_all = false;
            }
        }
        if serves_all || lead.len() <= effort * rows {
            break;
        }
    }
    pool.partial_shuffle(rng, rows).0.to_vec()
}
