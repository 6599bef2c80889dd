//! Whatever its peers say, a feed neither panics nor gives up, and it frees what they held.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use potluck_hub::protocol::{
    Answer, Cause, Collation, Item, Join, Key, Lane, LaneName, LaneStatus, Loan, Mark, Notes,
    Origin, Outcome, PassSeed, PassSettings, Profile, Progress, Request, RequestKind, StepReport,
    StreamBatch, TaskKind, TaskTime, ToHub, ToWorker, Verdict,
};
use potluck_hub::{Feed, Outgoing, PeerId, WorkerInspector};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_bytes::ByteBuf;

/// Makes up messages. Most numbers are small, so that they often refer to something.
struct Babbler(SmallRng, Topic);

#[derive(Clone, Copy, PartialEq)]
enum Topic {
    Anything,
    /// Lanes take each other's rows only after several messages that fit, which chance alone
    /// would hardly bring about.
    SharedStreams,
}

impl Babbler {
    fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    fn number(&mut self) -> u64 {
        match self.below(12) {
            0 => u64::MAX >> self.below(64),
            _ => self.below(6) as u64,
        }
    }

    fn list<T>(&mut self, element: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.below(5)).map(|_| element(self)).collect()
    }

    fn bytes(&mut self) -> ByteBuf {
        self.list(|this| this.0.random::<u8>()).into()
    }

    fn item(&mut self) -> Item {
        let key = match self.below(4) {
            0 => Key::Pickled(self.bytes()),
            _ => Key::Index(self.number() as i64),
        };
        Item { key, seed: self.number() }
    }

    fn origin(&mut self) -> Origin {
        let rows = self.0.random::<bool>().then(|| self.list(|this| this.number() as u32));
        Origin { items: self.list(Self::item), rows }
    }

    fn join(&mut self) -> ToHub {
        let window_bytes = [0, 2_000, 1 << 20, u64::MAX][self.below(4)];
        let (share, order, cursor) = (String::new(), String::new(), Some((0, self.number())));
        ToHub::Join(Join {
            share,
            order,
            pipeline: Default::default(),
            lends_only: false,
            window_bytes,
            pid: 0,
            job: self.number(),
            cursor,
            profile: self.profile(),
        })
    }

    fn profile(&mut self) -> Profile {
        let (seeds_together, is_audited, is_shuffled, has_map, has_weights) = self.0.random();
        let weight = |it: &mut Self| [1.0, 2.0, 0.0, -1.0, f64::NAN][it.below(5)];
        Profile {
            samples: self.below(50) as u32,
            map: bool::then(has_map, || self.list(|it| it.below(50) as u32)),
            weights: bool::then(has_weights, || self.list(weight)),
            audit_keys: self.list(|it| it.number().cast_signed()),
            seeds_together,
            is_audited,
            is_shuffled,
            window_limit: (self.below(4) == 0).then(|| self.number()),
            lets_window_grow: self.0.random(),
            audit_limit: (self.below(4) == 0).then(|| self.number()),
            agreement: (self.below(4) == 0).then(|| self.number()),
            ..Profile::default()
        }
    }

    fn keeps_to_streams(&mut self) -> bool {
        self.1 == Topic::SharedStreams && self.below(8) > 0
    }

    fn worker_number(&mut self) -> u32 {
        if self.keeps_to_streams() { 0 } else { self.number() as u32 }
    }

    fn stream_batch(&mut self, rows: u32) -> StreamBatch {
        StreamBatch { iteration: self.number(), first: self.number(), rows }
    }

    fn step_report(&mut self) -> Box<StepReport> {
        let seeds = if self.keeps_to_streams() { 0 } else { self.number() };
        let status = LaneStatus {
            name: (self.below(8) > 0).then_some(LaneName { worker: 0, seeds, start: 0 }),
            may_take: self.below(8) > 0,
            may_run_ahead: self.0.random(),
            position: if self.0.random() { 0 } else { self.number() },
        };
        let mark =
            (self.below(4) > 0).then(|| Mark { is_last: self.below(4) == 0, note: self.bytes() });
        let answer = [None, Some(Answer::Block), Some(Answer::Offer)][self.below(3)];
        Box::new(StepReport { status, rows_read: self.number() as u32, mark, answer })
    }

    fn kind(&mut self) -> RequestKind {
        // Sizes just within the limit are left out only because they are slow.
        let rows = [0, 1, 2, 3, 5, 40, u32::MAX][self.below(7)];
        match self.below(9) {
            _ if self.keeps_to_streams() => RequestKind::SharedStream(self.stream_batch(2)),
            8 => RequestKind::SharedStream(self.stream_batch(rows)),
            7 => {
                RequestKind::Named { items: self.list(Self::item), names: self.list(Self::number) }
            }
            6 => RequestKind::Recorded(self.list(Self::origin)),
            0 => RequestKind::Latest(rows),
            1 => RequestKind::Stream { rows, iteration: self.number() },
            2 | 3 => RequestKind::Fixed(self.list(Self::item)),
            _ => RequestKind::Any(rows),
        }
    }

    fn as_trainer(&mut self) -> ToHub {
        let choice = if self.keeps_to_streams() { 3 + self.below(9) } else { self.below(12) };
        match choice {
            0 | 1 => {
                let collation =
                    [Collation::Rows, Collation::Separate, Collation::Fused][self.below(3)];
                let (own_order, wants_origins, checks_files) = self.0.random();
                let needs = self.list(Self::bytes);
                ToHub::Begin(PassSettings {
                    needs,
                    collation,
                    own_order,
                    wants_origins,
                    checks_files,
                })
            }
            2 => ToHub::Substitute(self.number(), self.list(|b| (b.number() as u32, b.item()))),
            3..6 => ToHub::Release(self.number()),
            6 if self.0.random() => ToHub::Ping,
            6 => {
                let (pass_and_rank, generators, seed) =
                    (self.number(), self.number(), self.number());
                ToHub::ProposeSeed(PassSeed { pass_and_rank, generators, seed })
            }
            7 if self.below(4) == 0 => ToHub::Rest,
            7 => ToHub::Status,
            _ => {
                let (kind, worker) = (self.kind(), self.worker_number());
                let has_lane =
                    matches!(kind, RequestKind::Stream { .. } | RequestKind::SharedStream(_))
                        || self.below(16) == 0;
                let lane = has_lane.then(|| Lane { worker, start: self.bytes() });
                ToHub::Request(self.number(), Request { kind, collate_seed: 0, lane })
            }
        }
    }

    fn seconds(&mut self) -> f32 {
        [0.0, 1e-30, 0.001, 0.001, -1.0, f32::MAX, f32::INFINITY, f32::NAN][self.below(8)]
    }

    fn as_worker(&mut self, task: u64, room: u64) -> ToHub {
        let failure = match self.below(10) {
            0 => Some(Cause::Deadly),
            1 => Some(Cause::Task(self.bytes())),
            5 if self.0.random() => Some(Cause::FileChanged(String::new())),
            5 => Some(Cause::Differs(Verdict {
                difference: String::new(),
                repeats: self.0.random(),
            })),
            2..5 => {
                let rows = BTreeSet::from_iter(self.list(|this| this.number() as u32));
                Some(Cause::Samples(rows.into_iter().map(|row| (row, self.bytes())).collect()))
            }
            _ => None,
        };
        let bytes = if self.0.random() { room } else { self.number() };
        let (lane_state, files) = (self.bytes(), self.bytes());
        let (kept_files, stream_state) = (self.list(Self::bytes), self.bytes());
        let step = (self.keeps_to_streams() || self.below(4) == 0).then(|| self.step_report());
        let notes = Notes { lane_state, files, kept_files, stream_state, step };
        let outcome = Outcome { bytes, rows: self.number() as u32, failure, notes };
        match self.below(8) {
            0 => ToHub::Ready(self.list(|this| this.number() as u16)),
            1 => ToHub::Enlarge(1 << self.below(64)),
            _ => ToHub::Done(
                task,
                outcome,
                TaskTime { cpu: self.seconds(), blocked: self.seconds() },
            ),
        }
    }
}

/// Returns how many samples the feed delivered, and how often it offered a lane another's rows.
fn babble(seed: u64, topic: Topic) -> (u64, u64) {
    let mut offers = 0;
    let (mut feed, mut babbler) =
        (Feed::new(seed, Default::default()), Babbler(SmallRng::seed_from_u64(seed), topic));
    let mut tasks: BTreeMap<PeerId, VecDeque<(u64, u64)>> = BTreeMap::new();
    let (mut peers, mut last_peer, mut now) = (Vec::new(), 0, Duration::ZERO);
    for _ in 0..300 {
        let word = Progress::new(babbler.number(), Some(babbler.number() as u32 / 2));
        let progress = &mut Scribbled(word);
        let place = babbler.below(peers.len().max(1));
        let mut peer = peers.get(place).copied().unwrap_or_default();
        let task = tasks.get(&peer).and_then(|tasks| tasks.front().copied());
        let message = match babbler.below(40) {
            _ if peers.len() < 2 => {
                (last_peer, peer) = (last_peer + 1, last_peer + 1);
                peers.push(peer);
                babbler.join()
            }
            0..4 => {
                last_peer += 1;
                let (number, standby) = (babbler.worker_number(), babbler.below(5) == 0);
                if feed.lend(peer, last_peer, Loan { number, pid: 0, standby, host: 0 }).is_ok() {
                    peer = last_peer;
                    peers.push(peer);
                }
                ToHub::Ready(vec![0])
            }
            4 => {
                feed.leave(peers.remove(place), progress);
                continue;
            }
            5 | 6 => {
                now += Duration::from_secs(babbler.below(3) as u64);
                feed.tick(now, progress);
                ToHub::Status
            }
            7 => babbler.join(),
            8 => babbler.as_worker(0, 0),
            _ => match task {
                Some((task, room)) => babbler.as_worker(task, room),
                None => babbler.as_trainer(),
            },
        };
        let is_answer = matches!(message, ToHub::Done(..));
        match feed.handle(peer, message, now, progress) {
            Ok(()) if is_answer => drop(tasks.entry(peer).or_default().pop_front()),
            // The server expels at once. Staying on reaches many more states.
            Err(_) if babbler.below(10) == 0 => feed.expel(peer),
            _ => {}
        }
        feed.step(now).expect("one peer has brought the hub down");
        for (peer, message) in feed.outgoing() {
            let tasks = tasks.entry(peer).or_default();
            match (message, tasks.front_mut()) {
                (Outgoing::Worker(ToWorker::Enlarged(region)), Some(task)) => task.1 = region.len,
                (Outgoing::Worker(ToWorker::Task(task)), _) => {
                    offers += u64::from(
                        matches!(&task.kind, TaskKind::StreamStep(step) if !step.offer.is_empty()),
                    );
                    tasks.push_back((task.id, task.region.len));
                }
                _ => {}
            }
        }
    }
    peers.into_iter().for_each(|peer| feed.leave(peer, &mut Scribbled(Progress::default())));
    feed.step(now).unwrap();
    let status = feed.status();
    assert!(status.shared_bytes <= status.window_bytes, "{status:?}");
    (status.delivered, offers)
}

fn babbles(seeds: u64, topic: Topic) -> impl Iterator<Item = (u64, u64)> {
    (0..seeds).map(move |seed| {
        std::panic::catch_unwind(|| babble(seed, topic)).unwrap_or_else(|_| panic!("{seed}"))
    })
}

#[test]
fn arbitrary_messages_never_bring_a_feed_down() {
    let delivered: u64 = babbles(3_000, Topic::Anything).map(|(delivered, _)| delivered).sum();
    assert!(delivered > 3_000, "with {delivered} samples delivered, little was reached");
}

#[test]
fn lengthy_arbitrary_steps_of_streams_never_bring_a_feed_down() {
    let offers: u64 = babbles(3_000, Topic::SharedStreams).map(|(_, offers)| offers).sum();
    assert!(offers > 300, "with {offers} offers of rows, little was reached");
}

/// Shared memory in which every progress word is this one.
struct Scribbled(Progress);

impl WorkerInspector for Scribbled {
    fn progress(&mut self, _: potluck_shm::Region) -> Progress {
        self.0
    }

    fn is_stopped(&mut self, pid: u32) -> bool {
        pid.is_multiple_of(2)
    }
}
