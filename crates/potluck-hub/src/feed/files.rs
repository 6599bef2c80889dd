//! Keeps rows that were made from an old version of a file away from a pass that begins later.
//!
//! Workers note the files that they read. When a pass begins, the trainer's own workers look at the
//! files behind the window's rows and at those that other workers may hold in memory, and the
//! trainer gets no batch until they have. A change is rare, so the answer to one is simple: the
//! window is emptied, and every trainer joins again with new workers. A finite stream cannot move
//! to new workers, so there the passes that are under way only stop sharing with later ones.

use std::rc::Rc;

use rustc_hash::FxHashSet;
use serde_bytes::ByteBuf;

use super::block::{Claim, KeptFiles};
use super::peer::{Outgoing, PeerId};
use super::state::Feed;
use crate::protocol::{Cause, TaskId, TaskKind, ToTrainer};

/// The notes of one check take about this much, so that several workers can share the checking.
const BYTES_PER_CHECK: usize = 1 << 20;

impl Feed {
    pub(super) fn check_files(&mut self, id: PeerId) {
        // What its own persistent workers have in memory is what torch would give it too.
        let workers = self.pool.workers.values().filter(|worker| !worker.is_leaving);
        let (own, others): (Vec<_>, Vec<_>) = workers.partition(|worker| worker.lender == id);
        let mut seen: FxHashSet<_> = own.iter().map(|w| Rc::as_ptr(&w.kept_files)).collect();
        let made = self.store.window.iter().filter_map(|block| block.prepared.get());
        let made: Vec<_> = made.filter(|it| !seen.contains(&Rc::as_ptr(&it.files.1))).collect();
        let kept = (made.iter().map(|prepared| &prepared.files.1))
            .chain(others.iter().map(|worker| &worker.kept_files))
            .filter(|kept| seen.insert(Rc::as_ptr(kept)))
            .flat_map(|kept| kept.borrow().clone());
        let notes = made.iter().map(|prepared| prepared.files.0.clone()).chain(kept).collect();
        self.plan_file_checks(id, notes);
        if let Some(trainer) = self.trainers.get_mut(&id) {
            trainer.file_checks.last_earlier_task = self.pool.last_task;
        }
    }

    fn plan_file_checks(&mut self, id: PeerId, mut notes: Vec<ByteBuf>) {
        let Some(trainer) = self.trainers.get_mut(&id) else { return };
        notes.retain(|note| !note.is_empty());
        while !notes.is_empty() {
            let (mut some, mut bytes) = (Vec::new(), 0);
            while let Some(note) = notes.pop_if(|_| bytes < BYTES_PER_CHECK) {
                bytes += note.len();
                some.push(note);
            }
            let check = self.store.plan(TaskKind::CheckFiles(some), id);
            trainer.file_checks.pending.push(Claim::all_of(check));
        }
    }

    /// Takes the notes of a finished task, and returns all that its worker may hold in memory.
    pub(super) fn note_files(
        &mut self,
        worker: PeerId,
        task: TaskId,
        files: &ByteBuf,
        newly_kept: Vec<ByteBuf>,
    ) -> KeptFiles {
        let Some(worker) = self.pool.workers.get(&worker) else { return KeptFiles::default() };
        let (lender, kept) = (worker.lender, worker.kept_files.clone());
        let began_later = self.trainers.iter().filter(|(id, trainer)| {
            **id != lender && task <= trainer.file_checks.last_earlier_task
        });
        for id in began_later.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.plan_file_checks(id, newly_kept.iter().chain([files]).cloned().collect());
        }
        kept.borrow_mut().extend(newly_kept);
        kept
    }

    pub(super) fn judge_file_checks(&mut self) {
        let mut change = None;
        for (id, trainer) in &mut self.trainers {
            let pending = &mut trainer.file_checks.pending;
            for check in pending.extract_if(.., |check| check.block.is_prepared()) {
                let Some(cause) = check.block.failure() else { continue };
                let found = match cause {
                    Cause::FileChanged(change) => change.clone(),
                    _ => "its files could not be checked".into(),
                };
                if trainer.profile.reads_finite_stream {
                    trainer.streams.note_changed_file(self.file_changes + 1);
                    let message = ToTrainer::StreamOutdated(found.clone());
                    self.outbox.push((*id, Outgoing::Trainer(message)));
                }
                change.get_or_insert(found);
            }
        }
        let Some(change) = change else { return };
        tracing::info!(?change, "outdated");
        self.store.clear();
        self.file_changes += 1;
        let movable = self.trainers.iter().filter(|(_, it)| !it.profile.reads_finite_stream);
        for id in movable.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.turn_away(id);
            self.trainers.entry(id).and_modify(|trainer| trainer.begin(Default::default()));
            self.pool.take_back(id);
            self.tell(id, ToTrainer::Outdated(change.clone()));
        }
        self.pool.workers.values_mut().for_each(|worker| worker.kept_files = KeptFiles::default());
    }
}
