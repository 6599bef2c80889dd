//! One hub's shared memory: who may touch each region, and what it holds.
//!
//! A hold lasts from the moment the hub names a region until its holder lets go or dies.

use potluck_hub::PeerId;
use potluck_hub::protocol::Progress;
use potluck_shm::{Part, Region};
use rustc_hash::FxHashMap;

use crate::host::Pid;

/// One prepared copy of one sample. The seed tells copies apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub index: u32,
    pub seed: u64,
    /// The trainer whose differing code made it, or 0 if it is as everybody's.
    pub quirk: Pid,
}

#[derive(Clone, Debug, Default)]
pub struct Content {
    pub samples: Vec<Sample>,
    /// The trainer whose code made one row of all the samples, and with which seed.
    pub collated: Option<(Pid, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Progress,
    Output(u64),
    /// The output of the worker's current task, in place of the first region.
    Enlarged,
    Input(u64),
    Batch(u64),
}

#[derive(Debug)]
struct Hold {
    peer: PeerId,
    purpose: Purpose,
    region: Region,
}

impl Hold {
    fn writes(&self) -> bool {
        matches!(self.purpose, Purpose::Progress | Purpose::Output(_) | Purpose::Enlarged)
    }
}

#[derive(Debug, Default)]
pub struct Memory {
    holds: Vec<Hold>,
    blocks: Vec<(Region, Content)>,
    /// Progress words by offset. As in real memory, a reused region keeps its old word.
    words: FxHashMap<u64, Progress>,
}

fn overlap(a: Region, b: Region) -> bool {
    a.offset < b.offset + b.len && b.offset < a.offset + a.len
}

impl Memory {
    pub fn grant(&mut self, peer: PeerId, purpose: Purpose, region: Region) {
        let new = Hold { peer, purpose, region };
        let clashes = |old: &&Hold| (old.writes() || new.writes()) && overlap(old.region, region);
        if let Some(old) = self.holds.iter().find(clashes) {
            panic!("a region was reused while held: {new:?} overlaps {old:?}");
        }
        if new.writes() {
            self.blocks.retain(|(block, _)| !overlap(*block, region));
        }
        self.holds.push(new);
    }

    pub fn let_go(&mut self, peer: PeerId, purpose: Purpose) {
        self.holds.retain(|hold| (hold.peer, hold.purpose) != (peer, purpose));
    }

    pub fn let_go_of_all(&mut self, peer: PeerId) {
        self.holds.retain(|hold| hold.peer != peer);
    }

    pub fn write(&mut self, region: Region, content: Content) {
        self.blocks.push((region, content));
    }

    pub fn gather(&self, parts: &[Part]) -> Content {
        let mut gathered = Content::default();
        for part in parts {
            let found = self.blocks.iter().find(|(block, _)| block.offset == part.block.offset);
            let (region, content) = found.expect("a block was overwritten, or never written");
            assert!(region.len <= part.block.len, "a block was cut short");
            if content.collated.is_some() {
                assert_eq!((parts.len(), &part.rows[..]), (1, &[0][..]), "a batch is one row");
                return content.clone();
            }
            gathered.samples.extend(part.rows.iter().map(|row| content.samples[*row as usize]));
        }
        gathered
    }

    pub fn note(&mut self, region: Region, progress: Progress) {
        self.words.insert(region.offset, progress);
    }

    pub fn progress(&self, region: Region) -> Progress {
        self.words.get(&region.offset).copied().unwrap_or_default()
    }
}
