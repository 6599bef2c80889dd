//! What a run is made of. All times are in microseconds.

use potluck_hub::protocol::Collation;

pub type Micros = u64;
pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub order: Order,
    pub dataset: Dataset,
    pub window_bytes: u64,
    /// How far the window may grow for a trainer that is behind, if it may.
    pub grown_bytes: Option<u64>,
    pub is_audited: bool,
    pub cpus: u16,
    /// The longest that a message travels.
    pub latency: Micros,
    pub trainers: Vec<Script>,
    pub faults: Vec<(Micros, Fault)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Any,
    Fixed,
    Latest,
    /// Each worker reads its own lane of a finite stream.
    Stream,
}

#[derive(Clone, Debug, Default)]
pub struct Dataset {
    pub len: u32,
    /// The size of the largest sample. With `ragged`, others are down to half as large.
    pub bytes: u64,
    pub ragged: bool,
    pub cost: Micros,
    /// Samples that take 50 times as long.
    pub slow: Vec<u32>,
    pub failing: Vec<u32>,
    pub deadly: Vec<u32>,
    /// It has `__getitems__`, so a death points at no row.
    pub batched: bool,
    /// Collating and streaming raise now and then.
    pub flaky: bool,
    /// Iterating over it changes it, so a persistent worker must read each pass itself in the end.
    pub remembers: bool,
}

impl Dataset {
    pub fn bytes_of(&self, index: u32) -> u64 {
        if self.ragged { self.bytes - self.bytes * u64::from(index % 5) / 8 } else { self.bytes }
    }

    pub fn cost_of(&self, index: u32) -> Micros {
        if self.slow.contains(&index) { 50 * self.cost } else { self.cost }
    }
}

/// What one trainer does.
#[derive(Clone, Debug)]
pub struct Script {
    pub start: Micros,
    /// Without any, it has one standby worker.
    pub workers: u32,
    pub batch_size: usize,
    /// How many batches it keeps asked for. On a stream, that is for each worker.
    pub depth: usize,
    /// How long it trains on one batch.
    pub step: Micros,
    /// By how much a step may be shorter or longer than that.
    pub jitter: Micros,
    pub collation: Collation,
    pub in_order: bool,
    pub substitutes: bool,
    /// Whether it makes a new loader for each pass.
    pub rebuilds: bool,
    /// Whether it ends its workers between two passes, as a loader without persistent ones does.
    pub rests: bool,
    /// It reads the indices that this divides.
    pub stride: usize,
    /// Whether it tells the hub of those indices, as a fold does. A shard does not.
    pub is_mapped: bool,
    /// From when on its code makes other samples than the rest do, at every tenth seed.
    pub differs_from: Option<Micros>,
    /// Trainers with the same one read the same fixed order.
    pub shuffle_seed: u64,
    /// Whether it leaves out the short last batch of each lane.
    pub drops_last: bool,
    /// How many times a row of a stream costs its workers what the dataset says.
    pub slowness: u64,
    /// The row of each lane from which its workers neither give nor take any.
    pub alone_from: Option<u64>,
    /// For each pass, the number of batches after which it is abandoned, if it is.
    /// Without any, the trainer only lends its workers, until the others are done.
    pub passes: Vec<Option<usize>>,
}

impl Script {
    pub fn plain(start: Micros, batch_size: usize, step: Micros, passes: usize) -> Self {
        Self {
            start,
            workers: 0,
            batch_size,
            depth: 3,
            step,
            jitter: 0,
            collation: Collation::Rows,
            in_order: true,
            substitutes: false,
            rebuilds: false,
            rests: false,
            stride: 1,
            is_mapped: false,
            differs_from: None,
            shuffle_seed: 0,
            drops_last: false,
            slowness: 1,
            alone_from: None,
            passes: vec![None; passes],
        }
    }

    pub fn keeps_workers(&self) -> bool {
        !self.rests && !self.rebuilds
    }

    /// What the hub calls an index, and the reverse.
    pub fn rank(&self, index: usize) -> usize {
        if self.is_mapped { index / self.stride } else { index }
    }

    pub fn index(&self, rank: u32) -> u32 {
        if self.is_mapped { rank * self.stride as u32 } else { rank }
    }

    pub fn lender(workers: u32) -> Self {
        Self { workers, ..Self::plain(0, 1, 0, 0) }
    }
}

/// Trainers are named by their place in the scenario, and workers by that and their own.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillHub,
    StopHub(Micros),
    KillTrainer(usize),
    /// Stops it with its workers, for a time or until the others are done.
    StopTrainer(usize, Option<Micros>),
    /// Stops only its own process, so that batches stay on their way while its workers go on.
    StopTrainerAlone(usize, Micros),
    /// The hub drops it, and it reads on for a time before it ends.
    Expel(usize, Micros),
    KillWorker(usize, usize),
    StopWorker(usize, usize, Option<Micros>),
    /// Every sample fails in its workers from now on.
    BreakWorkers(usize),
    /// It finds that its fingerprint no longer covers its dataset.
    Outdate(usize),
    /// It finds that only its own process can read its dataset.
    NeedOwnProcess(usize),
}

impl Scenario {
    /// A feed in any order, without faults.
    pub fn calm(dataset: Dataset, window_rows: u64, trainers: Vec<Script>) -> Self {
        let window_bytes = window_rows * dataset.bytes;
        let (order, faults) = (Order::Any, Vec::new());
        let is_audited = false;
        Self {
            seed: 0,
            order,
            dataset,
            window_bytes,
            grown_bytes: None,
            is_audited,
            cpus: 4,
            latency: 50,
            trainers,
            faults,
        }
    }
}
