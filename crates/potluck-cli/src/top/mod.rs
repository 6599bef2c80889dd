//! `potluck top`: the terminal, the keys and the clock.

mod screen;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::sync::mpsc;
use std::time::Duration;

use potluck_core::{Error, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::snapshot::Snapshot;

const REFRESH: Duration = Duration::from_secs(1);
/// Rates are taken over this many refreshes, or whole batches would make them flicker.
const SMOOTHING: usize = 3;

enum Update {
    Snapshot(Result<Snapshot>),
    Input(std::io::Result<Event>),
}

pub fn run() -> Result<()> {
    if !std::io::stdout().is_terminal() {
        return Err(Error::invalid("top needs a terminal; `potluck status` prints plain text"));
    }
    let outcome = ratatui::try_init().map_err(unusable).and_then(watch);
    ratatui::restore();
    outcome
}

fn watch(mut terminal: DefaultTerminal) -> Result<()> {
    let (mut snapshots, mut scroll) = (VecDeque::new(), 0_usize);
    for update in listen() {
        let page = usize::from(terminal.size().map_err(unusable)?.height.saturating_sub(2));
        match update {
            Update::Snapshot(snapshot) => {
                snapshots.push_front(snapshot?);
                snapshots.truncate(SMOOTHING + 1);
            }
            Update::Input(event) => {
                if let Some(key) = event.map_err(unusable)?.as_key_press_event() {
                    scroll = match key.code {
                        KeyCode::Char('q' | 'Q') | KeyCode::Esc => break,
                        KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                        KeyCode::Down | KeyCode::Char('j') => scroll + 1,
                        KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
                        KeyCode::PageDown | KeyCode::Char(' ') => scroll + page,
                        KeyCode::PageUp => scroll.saturating_sub(page),
                        _ => scroll,
                    };
                }
            }
        }
        if let Some(now) = snapshots.front() {
            let earlier = snapshots.iter().skip(1).rev().collect::<Vec<_>>();
            let draw = |frame: &mut ratatui::Frame| screen::draw(frame, now, &earlier, &mut scroll);
            terminal.draw(draw).map_err(unusable)?;
        }
    }
    Ok(())
}

/// A stopped hub holds a snapshot up for seconds, and the keys must work meanwhile.
fn listen() -> mpsc::Receiver<Update> {
    let (snapshots, update) = mpsc::sync_channel(0);
    let keyboard = snapshots.clone();
    std::thread::spawn(move || while keyboard.send(Update::Input(event::read())).is_ok() {});
    std::thread::spawn(move || {
        while snapshots.send(Update::Snapshot(Snapshot::take())).is_ok() {
            std::thread::sleep(REFRESH);
        }
    });
    update
}

fn unusable(cause: std::io::Error) -> Error {
    Error::internal(format!("cannot use the terminal: {cause}"))
}
