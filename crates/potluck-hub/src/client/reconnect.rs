//! Keeps trying to reach a remote feed, while the trainer waits or works by itself.

use std::sync::{Arc, Weak};
use std::time::Duration;

use potluck_cluster::rendezvous::delay;
use potluck_core::{ErrorKind, Result};
use potluck_shm::spawn;

use super::attachment::{ATTEMPTS, HubAddress};
use super::losses::Losses;
use super::state::{Event, Shared};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Leaves the outcome of each attempt in `State::reconnected`, until one succeeds.
///
/// Nobody waits for the thread, so a loader closes at once however slow the network is.
pub fn start(shared: &Arc<Shared>, address: HubAddress) -> Result<()> {
    let shared = Arc::downgrade(shared);
    spawn("potluck-reconnect", move || reconnect(&shared, &address))
}

fn reconnect(shared: &Weak<Shared>, address: &HubAddress) -> Option<()> {
    let is_over = || shared.upgrade().is_none_or(|shared| shared.lock().fatal.is_some());
    let (mut pause, mut reported) = (FIRST_PAUSE, None);
    while !is_over() {
        let cursor = shared.upgrade()?.lock().cursor;
        let outcome = address.try_attach(cursor, &is_over, &Losses::new(ATTEMPTS));
        let (failure, shared) = (outcome.as_ref().err().cloned(), shared.upgrade()?);
        let mut state = shared.lock();
        state.reconnected = Some(outcome).filter(|_| state.fatal.is_none());
        shared.receiver_wakeup.notify();
        let error = failure?;
        // A wrong token does not end a run that is under way, but the user must hear of it.
        if state.is_cut_off
            && error.kind != ErrorKind::Unavailable
            && reported.replace(error.clone()).as_ref() != Some(&error)
        {
            state.notices.push_back(Event::CutOff(error));
        }
        drop(state);
        drop(shared);
        delay(pause / 2, pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    None
}
