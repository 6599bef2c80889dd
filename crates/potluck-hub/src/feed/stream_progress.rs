//! Takes in what has happened to the lanes of shared streams: finished steps, and time gone by.

use std::time::Duration;

use super::state::Feed;

impl Feed {
    pub(super) fn bring_lanes_up_to_date(&mut self, elapsed: Duration, now: Duration) {
        let (crowding, mut caught_up) = (self.pool.workers_per_cpu(), Vec::new());
        for (id, trainer) in &mut self.trainers {
            let streams = &mut trainer.streams;
            let is_loop_waiting = streams.is_loop_waiting();
            streams.silence += elapsed;
            for (worker, lane) in &mut streams.by_worker {
                lane.patience.pass_time(elapsed, is_loop_waiting && lane.is_starved());
                let (before, was_reading) = (lane.status, lane.is_reading());
                let was_behind = before.position < lane.next().first;
                let block = lane.finish_step(streams.file_changes, &mut self.store);
                lane.answer(&mut trainer.batches);
                let Some(worked) = block.as_ref().and_then(|block| block.worked()) else {
                    continue;
                };
                // Every job has this lane, so jobs are compared by it alone.
                let is_first_lane = trainer.profile.rank == 0 && *worker == 0;
                let new_name = lane.status.name.filter(|name| before.name != Some(*name));
                if let Some(name) = new_name.filter(|_| is_first_lane) {
                    self.seen_names.note(trainer.reader.taker.job, name);
                }
                let rows = worked.report.rows_read;
                if was_reading {
                    lane.patience.note_own(rows, worked.effort, worked.took, crowding);
                }
                if was_reading && was_behind {
                    streams.last_detour = Some(now);
                    caught_up.push(((*id, *worker), rows));
                }
            }
        }
        for (id, rows) in caught_up {
            let lanes = self.trainers.values_mut().flat_map(|it| it.streams.by_worker.values_mut());
            lanes.for_each(|lane| lane.patience.note_caught_up(id, rows));
        }
    }
}
