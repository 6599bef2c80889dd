//! What a feed promises across the passes of a job: lanes, seeds, files and rests.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use potluck_hub::protocol::{
    Answer, Cause, Item, Join, Key, Lane, LaneName, LaneStatus, Loan, Mark, Notes, Outcome,
    PassSeed, PassSettings, Profile, Progress, Request, RequestKind, StepReport, StreamBatch, Task,
    TaskKind, TaskTime, ToHub, ToTrainer, ToWorker,
};
use potluck_hub::{Feed, Outgoing, PeerId, WorkerInspector};
use serde_bytes::ByteBuf;

const ROWS: u32 = 100;

struct Blind;

impl WorkerInspector for Blind {
    fn progress(&mut self, _: potluck_shm::Region) -> Progress {
        Progress::default()
    }

    fn is_stopped(&mut self, _: u32) -> bool {
        false
    }
}

/// A feed, and the messages that each of its peers has not looked at yet.
struct Table {
    feed: Feed,
    tasks: BTreeMap<PeerId, VecDeque<Task>>,
    heard: BTreeMap<PeerId, Vec<ToTrainer>>,
}

impl Table {
    fn new() -> Self {
        Self {
            feed: Feed::new(0, Default::default()),
            tasks: BTreeMap::new(),
            heard: BTreeMap::new(),
        }
    }

    fn say(&mut self, peer: PeerId, message: ToHub) {
        self.feed.handle(peer, message, Duration::ZERO, &mut Blind).unwrap();
        self.feed.step(Duration::ZERO).unwrap();
        for (peer, message) in self.feed.outgoing() {
            match message {
                Outgoing::Trainer(message) => self.heard.entry(peer).or_default().push(message),
                Outgoing::Worker(ToWorker::Task(task)) => {
                    self.tasks.entry(peer).or_default().push_back(task);
                }
                Outgoing::Worker(_) => {}
            }
        }
    }

    fn join(&mut self, trainer: PeerId, job: u64, profile: Profile) {
        let profile = Profile { samples: ROWS, ..profile };
        let join = Join { window_bytes: 1 << 30, job, profile, ..Join::default() };
        self.say(trainer, ToHub::Join(join));
    }

    fn lend(&mut self, trainer: PeerId, worker: PeerId, number: u32) {
        self.feed.lend(trainer, worker, Loan { number, pid: 0, standby: false, host: 0 }).unwrap();
        self.say(worker, ToHub::Ready(vec![0]));
    }

    fn begin(&mut self, trainer: PeerId) {
        let mut needs = vec![u8::MAX; ROWS as usize / 8];
        needs.push((1 << (ROWS % 8)) - 1);
        let pass = PassSettings {
            needs: vec![needs.into()],
            checks_files: true,
            ..PassSettings::default()
        };
        self.say(trainer, ToHub::Begin(pass));
    }

    fn request(&mut self, trainer: PeerId, batch: u64, kind: RequestKind, lane: Option<Lane>) {
        self.say(trainer, ToHub::Request(batch, Request { kind, collate_seed: 0, lane }));
    }

    /// Answers a worker's next task, and returns it.
    fn finish(&mut self, worker: PeerId, notes: Notes, failure: Option<Cause>) -> Option<Task> {
        let task = self.tasks.get_mut(&worker)?.pop_front()?;
        let rows = match &task.kind {
            TaskKind::Fetch { items, .. } => items.len() as u32,
            _ => notes.step.as_ref().map_or(0, |report| report.rows_read),
        };
        let outcome = Outcome { bytes: 0, rows, failure, notes };
        self.say(worker, ToHub::Done(task.id, outcome, TaskTime::default()));
        Some(task)
    }

    /// Answers all its tasks, and returns how many rows it has fetched and how many checks made.
    fn work(&mut self, worker: PeerId) -> (usize, usize) {
        let (mut fetched, mut checks) = (0, 0);
        while let Some(task) = self.finish(worker, Notes::default(), None) {
            match task.kind {
                TaskKind::Fetch { items, .. } => fetched += items.len(),
                TaskKind::Check(_) => checks += 1,
                _ => {}
            }
        }
        (fetched, checks)
    }

    fn batches(&mut self, trainer: PeerId) -> usize {
        let heard = self.heard.remove(&trainer).unwrap_or_default();
        heard.iter().filter(|message| matches!(message, ToTrainer::Batch(..))).count()
    }

    fn seed(&mut self, trainer: PeerId, pass_and_rank: u64, generators: u64, seed: u64) -> u64 {
        self.say(trainer, ToHub::ProposeSeed(PassSeed { pass_and_rank, generators, seed }));
        match self.heard.get_mut(&trainer).and_then(Vec::pop) {
            Some(ToTrainer::Seed(agreed)) => agreed.seed,
            other => panic!("{other:?} is no seed"),
        }
    }
}

fn bytes(text: &str) -> ByteBuf {
    text.as_bytes().to_vec().into()
}

fn one_row(index: i64) -> RequestKind {
    RequestKind::Fixed(vec![Item { key: Key::Index(index), seed: 0 }])
}

fn key_of(task: &Task) -> Option<&Key> {
    if let TaskKind::Fetch { items, .. } = &task.kind {
        items.first().map(|it| &it.key)
    } else {
        None
    }
}

#[test]
fn a_successor_goes_on_with_its_lane_in_order_and_from_its_last_state() {
    let mut table = Table::new();
    table.join(1, 1, Profile::default());
    (0..2).for_each(|number| table.lend(1, 10 + u64::from(number), number));
    for batch in 0..8 {
        let lane = Lane { worker: batch % 2, start: ByteBuf::new() };
        table.request(1, batch.into(), one_row(batch.into()), Some(lane));
    }
    table.finish(10, Notes { lane_state: bytes("after 0"), ..Notes::default() }, None);
    table.finish(10, Notes::default(), None);
    assert_eq!(table.work(11), (4, 0));

    // The successor is ready before the hub has heard of the death.
    table.lend(1, 12, 0);
    assert!(table.finish(12, Notes::default(), None).is_none());
    table.feed.leave(10, &mut Blind);
    table.say(1, ToHub::Ping);
    for (key, start) in [(4, "after 0"), (6, "")] {
        let task = table.finish(12, Notes::default(), None).unwrap();
        assert_eq!(
            (key_of(&task), &task.lane_start),
            (Some(&Key::Index(key)), &Some(bytes(start)))
        );
    }
    assert_eq!((table.work(11), table.batches(1)), ((0, 0), 8));
}

#[test]
fn ranks_get_one_seed_exactly_if_they_draw_alike() {
    let mut table = Table::new();
    [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3)].into_iter().for_each(|(trainer, job)| {
        table.join(trainer, job, Profile::default());
    });
    let (rank_0, rank_1) = (100, 101);
    // The ranks of the first job draw alike, and those of the second do not.
    assert_eq!([table.seed(1, rank_0, 7, 11), table.seed(2, rank_1, 7, 12)], [11, 11]);
    assert_eq!([table.seed(3, rank_0, 8, 13), table.seed(4, rank_1, 9, 14)], [11, 14]);
    // A job's second loader draws otherwise, though it proposes a seed that the first one has.
    assert_eq!(table.seed(5, rank_0, 1, 15), 11);
    assert_ne!(table.seed(5, 102, 2, 11), 11);
    // A rank that is the first of its number goes by the other jobs' ranks that draw as it does.
    assert_eq!([table.seed(1, 200, 20, 21), table.seed(4, 201, 20, 22)], [21, 21]);
}

#[test]
fn a_row_reaches_one_rank_of_each_job() {
    let mut table = Table::new();
    let mut fetched = Vec::new();
    for (trainer, job) in [(1, 1), (2, 2), (3, 2)] {
        table.join(trainer, job, Profile::default());
        table.lend(trainer, 10 + trainer, 0);
        table.begin(trainer);
        table.request(trainer, 0, RequestKind::Any(ROWS), None);
        let rounds = (0..ROWS).flat_map(|_| 11..=10 + trainer);
        fetched.push(rounds.map(|worker| table.work(worker).0).sum::<usize>());
        assert_eq!(table.batches(trainer), 1);
    }
    assert_eq!(fetched, [100, 0, 100]);
}

#[test]
fn a_pass_gets_no_row_until_the_files_of_earlier_rows_are_checked() {
    for (is_late, has_changed) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut table = Table::new();
        table.join(1, 1, Profile::default());
        table.lend(1, 11, 0);
        table.request(1, 0, one_row(0), None);
        let kept_files = vec![bytes("labels")];
        let notes = Notes { files: bytes("image"), kept_files, ..Notes::default() };
        if !is_late {
            table.finish(11, notes.clone(), None);
        }
        table.join(2, 2, Profile::default());
        table.lend(2, 12, 0);
        table.say(2, ToHub::Begin(PassSettings { checks_files: true, ..PassSettings::default() }));
        table.request(2, 0, one_row(0), None);
        if is_late {
            table.finish(11, notes, None);
        }
        assert_eq!((table.batches(1), table.batches(2)), (1, 0));

        let failure = has_changed.then(|| Cause::FileChanged("changed".into()));
        let Some(Task { kind: TaskKind::CheckFiles(mut files), .. }) =
            table.finish(12, Notes::default(), failure)
        else {
            panic!("the files are not checked");
        };
        files.sort();
        assert_eq!(files, [bytes("image"), bytes("labels")]);
        if has_changed {
            let outdated = [ToTrainer::Outdated("changed".into())];
            assert!(table.heard[&1] == outdated && table.heard[&2] == outdated);
            assert_eq!(table.feed.status().window_bytes, 0);
        } else {
            assert_eq!(table.batches(2), 1);
        }
    }
}

/// Trainers of finite streams, each with one worker whose id is ten more than its own.
impl Table {
    fn join_stream(&mut self, trainer: PeerId) {
        self.join(trainer, trainer, Profile { reads_finite_stream: true, ..Profile::default() });
        self.lend(trainer, 10 + trainer, 0);
    }

    fn begin_stream(&mut self, trainer: PeerId, finds_change: bool) {
        self.say(trainer, ToHub::Begin(PassSettings { checks_files: true, ..Default::default() }));
        let failure = finds_change.then(|| Cause::FileChanged("changed".into()));
        let check = self.finish(10 + trainer, Notes::default(), failure);
        assert!(check.is_some() || !finds_change, "the files are not checked");
    }

    fn ask_lane(&mut self, trainer: PeerId, id: u64, row: u64) {
        let kind = RequestKind::SharedStream(StreamBatch { iteration: 0, first: row, rows: 1 });
        self.request(trainer, id, kind, Some(Lane { worker: 0, start: ByteBuf::new() }));
    }

    /// Has the trainer get a batch of one row. Returns whether that was another job's.
    fn takes(&mut self, trainer: PeerId, row: u64) -> bool {
        self.ask_lane(trainer, row, row);
        let Some(TaskKind::StreamStep(step)) =
            self.tasks[&(10 + trainer)].front().map(|it| &it.kind)
        else {
            panic!("its worker has no step");
        };
        let (takes, name) =
            (!step.offer.is_empty(), Some(LaneName { worker: 0, seeds: 0, start: 0 }));
        let position = if takes { 1 } else { row + 1 };
        let report = StepReport {
            status: LaneStatus { name, may_take: true, may_run_ahead: false, position },
            rows_read: (!takes).into(),
            mark: (!takes).then(Mark::default),
            answer: Some(if takes { Answer::Offer } else { Answer::Block }),
        };
        let notes = Notes { files: bytes("shard"), step: Some(report.into()), ..Notes::default() };
        self.finish(10 + trainer, notes, None);
        let heard = self.heard.remove(&trainer).unwrap_or_default();
        assert!(matches!(heard.last(), Some(ToTrainer::Batch(..))), "{heard:?}");
        assert!(!heard.iter().any(|message| matches!(message, ToTrainer::Outdated(_))));
        self.say(trainer, ToHub::Release(row));
        takes
    }

    /// Every lane reads its first row itself.
    fn takes_second_row(&mut self, trainer: PeerId) -> bool {
        assert!(!self.takes(trainer, 0));
        self.takes(trainer, 1)
    }
}

#[test]
fn a_changed_file_keeps_later_passes_from_an_earlier_streams_rows_and_turns_nobody_away() {
    for has_changed in [false, true] {
        let mut table = Table::new();
        (1..=3).for_each(|trainer| table.join_stream(trainer));
        table.begin_stream(1, false);
        table.takes(1, 0);
        table.begin_stream(2, has_changed);
        // The first pass goes on, and its worker may still have the old file open.
        assert!(!table.takes(1, 1));
        assert_eq!(table.takes_second_row(2), !has_changed);

        // This one's workers are older than the change, and its check has nothing left to find.
        table.begin_stream(3, false);
        assert_eq!(table.takes_second_row(3), !has_changed);

        table.join_stream(4);
        table.begin_stream(4, false);
        assert!(table.takes_second_row(4), "passes after the change do not share");
    }
}

#[test]
fn a_persistent_worker_from_before_a_changed_file_supplies_no_new_job() {
    let mut table = Table::new();
    for trainer in [1, 2] {
        table.join_stream(trainer);
        table.begin_stream(trainer, false);
        table.takes(trainer, 0);
    }
    table.begin_stream(1, true);
    assert!(!table.takes_second_row(1));
    table.join_stream(3);
    table.begin_stream(3, false);
    assert!(!table.takes_second_row(3));
}

#[test]
fn a_lane_does_no_work_for_a_request_that_was_given_up() {
    let mut table = Table::new();
    table.join_stream(1);
    table.begin_stream(1, false);
    (0..2).for_each(|row| table.ask_lane(1, row, row));
    table.say(1, ToHub::Release(1));
    assert!(table.finish(11, Notes::default(), None).is_some());
    assert_eq!((table.finish(11, Notes::default(), None), table.batches(1)), (None, 1));
}

fn audited() -> Profile {
    Profile { is_audited: true, is_shuffled: true, audit_keys: vec![0], ..Profile::default() }
}

/// One trainer has read so many rows and rests, and a second one has then joined.
fn after_a_rest(rows: u32) -> Table {
    let mut table = Table::new();
    table.join(1, 1, audited());
    table.lend(1, 11, 0);
    table.say(1, ToHub::Begin(PassSettings { own_order: true, ..PassSettings::default() }));
    let items = (0..rows).map(|row| Item { key: Key::Index(row.into()), seed: row.into() });
    table.request(1, 0, RequestKind::Fixed(items.collect()), None);
    table.work(11);
    table.say(1, ToHub::Rest);
    table.join(2, 2, audited());
    table.lend(2, 12, 0);
    table.begin(2);
    table.request(2, 0, RequestKind::Any(ROWS), None);
    table
}

#[test]
fn a_newcomer_is_admitted_by_the_window_of_a_resting_trainer_and_then_stays_admitted() {
    let mut table = after_a_rest(ROWS);
    let (fetched, checks) = table.work(12);
    assert!(fetched == 0 && checks > 0 && table.batches(2) == 1);
    assert_eq!(table.work(11), (0, 0));

    table.say(2, ToHub::Rest);
    table.lend(2, 13, 0);
    assert!(table.feed.status().trainers.iter().all(|trainer| trainer.is_admitted));
}

#[test]
fn a_newcomer_does_not_wait_for_a_resting_trainer_whose_window_is_too_small() {
    let mut table = after_a_rest(8);
    assert_eq!((table.work(12).0, table.batches(2)), (ROWS as usize, 1));
    let admitted: Vec<_> = table.feed.status().trainers.iter().map(|it| it.is_admitted).collect();
    assert_eq!(admitted, [false, true]);
}

#[test]
fn the_window_fits_the_job_with_the_least_memory_while_that_job_is_there() {
    let mut table = Table::new();
    table.join(1, 1, Profile::default());
    table.join(2, 2, Profile { window_limit: Some(1 << 20), ..Profile::default() });
    assert_eq!(table.feed.status().window_limit, 1 << 20);
    table.feed.leave(2, &mut Blind);
    assert_eq!(table.feed.status().window_limit, 1 << 30);
}

fn agreement_of(table: &Table, trainer: PeerId) -> Option<u64> {
    table.heard[&trainer].iter().find_map(|message| match message {
        ToTrainer::Agreed(agreement) => Some(*agreement),
        _ => None,
    })
}

#[test]
fn trainers_that_have_agreed_once_are_admitted_at_once_by_a_later_hub() {
    let mut table = after_a_rest(ROWS);
    table.work(12);
    let agreement = agreement_of(&table, 2);
    assert!(agreement.is_some() && agreement == agreement_of(&table, 1));

    let mut table = Table::new();
    for (trainer, agreement) in [(1, agreement), (2, agreement), (3, None), (4, Some(7))] {
        table.join(trainer, trainer, Profile { agreement, ..audited() });
    }
    let admitted: Vec<_> = table.feed.status().trainers.iter().map(|it| it.is_admitted).collect();
    assert_eq!(admitted, [true, true, false, false]);
}

#[test]
fn an_admission_compares_each_sample_of_a_small_dataset_once() {
    let audit_keys: Vec<_> = (0..10).collect();
    let profile = Profile { is_shuffled: false, audit_keys, audit_limit: Some(10), ..audited() };
    let mut table = Table::new();
    for trainer in [1, 2] {
        table.join(trainer, trainer, profile.clone());
        table.lend(trainer, 10 + trainer, 0);
    }
    let mut checked = Vec::new();
    while agreement_of(&table, 2).is_none() {
        table.work(11);
        let check = table.finish(12, Notes::default(), None).map(|task| task.kind);
        let Some(TaskKind::Check(origin)) = check else { panic!("{check:?} is no check") };
        checked.extend(origin.items.into_iter().map(|item| item.key));
    }
    assert_eq!(checked, (0..10).map(Key::Index).collect::<Vec<_>>());
}
