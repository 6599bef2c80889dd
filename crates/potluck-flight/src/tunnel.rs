//! One end of a Flight exchange, for a thread that waits in a [`Peers`] loop.
//!
//! A message is a `FlightData`'s `app_metadata`. Its body goes ahead of it in
//! [chunks](potluck_link::chunks), each a `data_header` and a `data_body`. An empty `FlightData` is
//! a heartbeat.
//!
//! Sending never blocks, so the two ends cannot deadlock. The queues are bounded all the same:
//! by each trainer's prefetch, and each worker's tasks.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arrow_flight::FlightData;
use bytes::Bytes;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::{FutureExt, Stream, StreamExt};
use potluck_cluster::rendezvous::PeriodicTimer;
use potluck_core::{Error, Result};
use potluck_hub::client::BEAT;
use potluck_link::chunks::{Assembler, Body};
use potluck_link::frame::MAX_MESSAGE_BYTES;
use potluck_link::{Patience, Peers, Wakeup, Watchdog};
use potluck_shm::{Allocator, OwnedArena, View};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use crate::send_queue::{Packets, SendQueue};

/// The largest gRPC message: a control message and its envelope.
pub const MAX_PACKET_BYTES: usize = MAX_MESSAGE_BYTES + 1024;
/// HTTP/2's default window suits small requests, and would keep a fast link idle.
pub const FLOW_WINDOW_BYTES: u32 = 32 << 20;

type Arrival = Result<(Bytes, Option<Body>)>;

pub struct Tunnel<Out, In> {
    pub queue: SendQueue,
    /// Blocks are written into it as they arrive, and a relay's trainers read them there.
    pub arena: OwnedArena,
    incoming: UnboundedReceiver<Arrival>,
    signals: Arc<Signals>,
    watchdog: Watchdog,
    _heartbeat: PeriodicTimer,
    messages: PhantomData<fn(Out) -> In>,
}

struct Signals {
    wakeup: Wakeup,
    /// Whether a packet has come since the last beat. It publishes nothing else, so it is relaxed.
    heard: AtomicBool,
}

/// Carries what the network brings into a [`Tunnel`].
pub struct Inlet {
    arrivals: UnboundedSender<Arrival>,
    assembler: Assembler,
    signals: Arc<Signals>,
}

impl<Out: Serialize, In: DeserializeOwned> Tunnel<Out, In> {
    /// Also returns the stream to send, and the inlet for the stream that is received.
    pub fn new(read_timeout: Duration) -> Result<(Self, Packets, Inlet)> {
        let (queue, packets) = SendQueue::new();
        let (arrivals, incoming) = mpsc::unbounded();
        let signals = Arc::new(Signals { wakeup: Wakeup::new()?, heard: false.into() });
        let beats = read_timeout.div_duration_f32(BEAT).ceil() as u32;
        let patience = Patience {
            subject: "the other host",
            beat: BEAT,
            first_beats: beats,
            later_beats: beats,
        };
        let arena = OwnedArena::new(Allocator::default())?;
        let tunnel = Self {
            _heartbeat: PeriodicTimer::start("potluck-heart", BEAT, queue.heartbeat())?,
            queue,
            arena: arena.clone(),
            incoming,
            signals: signals.clone(),
            watchdog: Watchdog::new(patience, None),
            messages: PhantomData,
        };
        Ok((tunnel, packets, Inlet { arrivals, assembler: Assembler::new(arena), signals }))
    }

    pub fn send(&self, message: &Out) -> Result<()> {
        let message =
            postcard::to_stdvec(message).map_err(|why| Error::internal(why.to_string()))?;
        let is_open = self.queue.push(FlightData::new().with_app_metadata(message));
        is_open.then_some(()).ok_or_else(closed)
    }

    /// The body is read later: see [`SendQueue::push_body`].
    pub fn send_with(&self, message: &Out, body: &View) -> Result<()> {
        self.queue.push_body(body);
        self.send(message)
    }

    /// Makes a wait of `peers` end when there is something to [`receive`](Self::receive).
    pub fn join(&self, peers: &Peers) -> Result<()> {
        peers.wake_on(&self.signals.wakeup)
    }

    /// Waits for the tunnel or a peer. Says whether a beat has passed, and fails after too much
    /// silence from the other host.
    pub fn wait(&mut self, peers: &mut Peers) -> Result<bool> {
        peers.flush();
        peers.wait(self.watchdog.until_beat().min(self.arena.release_unused(Instant::now())))?;
        if !self.watchdog.until_beat().is_zero() {
            return Ok(false);
        }
        if self.signals.heard.swap(false, Ordering::Relaxed) {
            self.watchdog.heard();
        }
        self.watchdog.beat(true).map(|()| true)
    }

    pub fn receive(&mut self) -> Result<Option<(In, Option<Body>)>> {
        let Some(arrival) = self.incoming.next().now_or_never() else { return Ok(None) };
        let (message, body) = arrival.ok_or_else(closed)??;
        let malformed = |why| Error::invalid(format!("malformed message: {why}"));
        Ok(Some((postcard::from_bytes(&message).map_err(malformed)?, body)))
    }
}

fn closed() -> Error {
    Error::unavailable("the connection was closed")
}

impl Inlet {
    /// Runs until the stream ends or the tunnel is dropped.
    pub async fn pump(
        mut self,
        mut packets: impl Stream<Item = Result<FlightData, Status>> + Unpin,
    ) {
        while !self.arrivals.is_closed() {
            // A peer that has vanished sends nothing, not even the end of its stream.
            let Ok(packet) = tokio::time::timeout(5 * BEAT, packets.next()).await else { continue };
            let Some(Ok(packet)) = packet else { break };
            self.signals.heard.store(true, Ordering::Relaxed);
            if let Err(error) = self.take(&packet) {
                self.deliver(Err(error));
                break;
            }
        }
        self.arrivals.close_channel();
        self.signals.wakeup.notify();
    }

    /// This keeps no part of the packet. While a part of one is held, tonic cannot reuse its buffer
    /// and allocates a new one for each packet.
    fn take(&mut self, packet: &FlightData) -> Result<()> {
        if !packet.data_body.is_empty() {
            self.assembler.push(&packet.data_header, &packet.data_body)?;
        }
        if !packet.app_metadata.is_empty() {
            let body = self.assembler.finish()?;
            self.deliver(Ok((Bytes::copy_from_slice(&packet.app_metadata), body)));
        }
        Ok(())
    }

    fn deliver(&self, arrival: Arrival) {
        let _ = self.arrivals.unbounded_send(arrival);
        self.signals.wakeup.notify();
    }
}
