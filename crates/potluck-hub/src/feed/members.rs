//! Which samples of the base dataset each trainer reads, and all that any of them reads.
//!
//! Serving first what folds have in common would bias their order. So every trainer makes its pass
//! over the whole *union* of the feed's maps, and passes over the rows outside its own.

use std::rc::Rc;

use potluck_core::planner::Needs;
use potluck_core::{Error, Result};

use crate::protocol::{MAX_INDEX, Profile};

/// A trainer that reads less than one in this many of the union draws its own blocks instead.
const SMALLEST_SHARE: usize = 16;

/// The indices of the base dataset that one trainer reads. It calls each by its rank among them.
#[derive(Debug, PartialEq)]
pub enum Members {
    /// The first so many.
    Range(u32),
    Sorted(Vec<u32>),
}

impl Members {
    /// Takes the map out of `profile`.
    pub fn of(profile: &mut Profile) -> Result<Self> {
        match profile.map.take() {
            None => Ok(Self::Range(profile.samples.min(MAX_INDEX))),
            Some(map) if map.is_sorted_by(|a, b| a < b) && map.last() < Some(&MAX_INDEX) => {
                Ok(Self::Sorted(map))
            }
            Some(_) => Err(Error::invalid("an index map must rise, and stay below 2^30")),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Range(len) => *len as usize,
            Self::Sorted(map) => map.len(),
        }
    }

    pub fn rank(&self, index: u32) -> Option<u32> {
        match self {
            Self::Range(len) => (index < *len).then_some(index),
            Self::Sorted(map) => map.binary_search(&index).ok().map(|rank| rank as u32),
        }
    }

    pub fn contains(&self, index: u32) -> bool {
        self.rank(index).is_some()
    }

    /// The indices whose ranks are in a bitmap.
    pub fn needs(&self, bitmap: &[u8]) -> Needs {
        let ranks = Needs::from_bitmap(bitmap);
        match self {
            Self::Range(_) => ranks,
            Self::Sorted(map) => {
                ranks.iter().filter_map(|r| map.get(r as usize).copied()).collect()
            }
        }
    }

    pub fn iter(&self) -> Box<dyn Iterator<Item = u32> + '_> {
        match self {
            Self::Range(len) => Box::new(0..*len),
            Self::Sorted(map) => Box::new(map.iter().copied()),
        }
    }

    pub fn is_small_part_of(&self, union: &Union) -> bool {
        self.len() * SMALLEST_SHARE < union.len()
    }

    pub fn is_within(&self, union: &Union) -> bool {
        self.iter().all(|index| union.contains(index))
    }
}

pub type Union = Rc<Needs>;

pub fn union<'a>(all: impl Iterator<Item = &'a Members>, known: Option<&Union>) -> Union {
    let known = known.into_iter().flat_map(|union| union.iter());
    Rc::new(known.chain(all.flat_map(Members::iter)).collect())
}
