//! Reads a feed for a stock Flight client, as one more trainer that lends no worker.

use std::time::Duration;

use arrow_array::RecordBatch;
use potluck_core::{Error, Result};
use potluck_hub::client::{Event, HubAddress, Session, Sharing};
use potluck_hub::protocol::{Key, PassSettings, Profile, Request, RequestKind};
use tokio::sync::mpsc::Sender;

use super::arrow::Converter;
use crate::Listing;

const BATCH_ROWS: u64 = 32;
const PREFETCH: usize = 3;
/// The largest dataset for which the set of indices that a pass lacks fits in one message.
const MAX_SHUFFLED: u64 = 1 << 30;

/// Identifies a feed among others that have the same name.
pub fn ticket(feed: &Listing) -> String {
    let digits: String =
        feed.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}")).collect();
    format!("{}@{}-{digits}", feed.name, feed.order)
}

/// The feed with this ticket, or the only one with this name.
pub fn find(mut feeds: Vec<Listing>, wanted: &[u8]) -> Result<Listing> {
    let wanted = String::from_utf8_lossy(wanted);
    let offered: Vec<_> = feeds.iter().map(ticket).collect();
    feeds.retain(|feed| feed.name == wanted.trim() || ticket(feed) == wanted);
    match feeds.pop() {
        Some(feed) if feeds.is_empty() => Ok(feed),
        found => {
            let count = if found.is_some() { "more than one feed" } else { "no feed" };
            Err(Error::invalid(format!("{wanted:.200} names {count}; the tickets are {offered:?}")))
        }
    }
}

/// Sends each sample once, or an endless stream until the receiver is dropped.
pub fn read(sharing: Sharing, samples: Option<u64>, client: &Sender<Result<RecordBatch>>) {
    if let Err(error) = read_pass(sharing, samples, client) {
        let _ = client.blocking_send(Err(error));
    }
}

fn read_pass(
    sharing: Sharing,
    samples: Option<u64>,
    client: &Sender<Result<RecordBatch>>,
) -> Result<()> {
    let (pass, mut kinds) = plan(&sharing.order, samples)?;
    let samples = samples.map_or(0, |len| len.min(MAX_SHUFFLED) as u32);
    let profile = Profile { samples, is_shuffled: sharing.order == "any", ..Profile::default() };
    let sharing = Sharing { profile, ..sharing };
    let session = Session::open(HubAddress::Shared(sharing), None)?;
    session.begin(pass)?;
    let mut open = std::collections::VecDeque::new();
    let (mut converter, send) = (Converter::default(), |batch| _ = client.blocking_send(Ok(batch)));
    while !client.is_closed() {
        for kind in kinds.by_ref().take(PREFETCH - open.len()) {
            open.push_back(session.request(Request { kind, collate_seed: 0, lane: None })?);
        }
        let Some(&batch) = open.front() else { break };
        match session.poll(Some(batch), true)? {
            Some(Event::Batch(_, received)) => {
                open.pop_front();
                for piece in received.pieces {
                    converter.push(piece)?.into_iter().for_each(send);
                }
            }
            Some(Event::Failed(..)) => {
                return Err(Error::internal("the dataset failed on a sample"));
            }
            Some(Event::Outdated(change)) => return Err(Error::unavailable(change)),
            Some(_) => {}
            None => session.wait(Duration::from_secs(1))?,
        }
    }
    converter.flush()?.into_iter().for_each(send);
    Ok(())
}

fn plan(
    order: &str,
    samples: Option<u64>,
) -> Result<(PassSettings, Box<dyn Iterator<Item = RequestKind>>)> {
    let spans = |len: u64| {
        (0..len).step_by(BATCH_ROWS as usize).map(move |at| at..len.min(at + BATCH_ROWS))
    };
    Ok(match (order, samples) {
        ("latest", _) => (
            PassSettings::default(),
            Box::new(std::iter::repeat(RequestKind::Latest(BATCH_ROWS as u32))),
        ),
        ("any", Some(len @ ..=MAX_SHUFFLED)) => {
            let mut everything = vec![u8::MAX; len as usize / 8];
            everything.push((1 << (len % 8)) - 1);
            let kinds = spans(len).map(|span| RequestKind::Any(span.count() as u32));
            (
                PassSettings { needs: vec![everything.into()], ..PassSettings::default() },
                Box::new(kinds),
            )
        }
        ("fixed", Some(len)) => {
            let seed = rand::random();
            let kinds = spans(len).map(move |span| {
                let keys = span.clone().map(|index| Key::Index(index.cast_signed())).collect();
                RequestKind::Fixed(potluck_hub::seeds::items(keys, seed, span.start, false))
            });
            (PassSettings::default(), Box::new(kinds))
        }
        ("drawn", _) => {
            return Err(Error::invalid("a feed that draws with replacement has no pass"));
        }
        _ => return Err(Error::invalid("this feed's dataset has no length")),
    })
}
