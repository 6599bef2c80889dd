//! One end of a Flight exchange, for a thread that waits in `poll`.
//!
//! A message is a `FlightData`'s `app_metadata`. Its body goes ahead of it in chunks, so that a
//! slow network still shows signs of life; each has the body's length as its `data_header`. An
//! empty `FlightData` is a heartbeat.
//!
//! Sending never blocks, so the two ends cannot deadlock. The queues are bounded all the same:
//! by each trainer's prefetch, and each worker's tasks.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use arrow_flight::FlightData;
use bytes::Bytes;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::{FutureExt, Stream, StreamExt};
use potluck_cluster::rendezvous::PeriodicTimer;
use potluck_core::{Error, Result};
use potluck_hub::Lease;
use potluck_hub::client::BEAT;
use potluck_link::Wakeup;
use potluck_link::frame::MAX_MESSAGE_BYTES;
use potluck_shm::View;
use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use crate::outbox::{Departures, Outbox};
use crate::shelf::Shelf;

/// The largest gRPC message: a control message and its envelope.
pub const MAX_PACKET_BYTES: usize = MAX_MESSAGE_BYTES + 1024;
/// HTTP/2's defaults suit small requests, and would keep a fast link idle.
pub const FRAME_BYTES: u32 = 1 << 20;
pub const FLOW_WINDOW_BYTES: u32 = 32 << 20;

/// A block that has arrived, on the tunnel's shelf.
pub struct Body {
    pub lease: Lease,
    pub bytes: View,
    filled: usize,
}

type Arrival = Result<(Bytes, Option<Body>)>;

pub struct Tunnel<Out, In> {
    pub outbox: Outbox,
    pub shelf: Shelf,
    incoming: UnboundedReceiver<Arrival>,
    signals: Arc<Signals>,
    patience: u32,
    _heart: PeriodicTimer,
    messages: PhantomData<fn(Out) -> In>,
}

/// The counters publish nothing but themselves, so relaxed access is enough.
struct Signals {
    wakeup: Wakeup,
    beats: AtomicU32,
    /// Counted, not timed: a process that was itself stopped must not blame the other end.
    silent_beats: AtomicU32,
}

/// Carries what the network brings into a [`Tunnel`].
pub struct Inlet {
    arrivals: UnboundedSender<Arrival>,
    shelf: Shelf,
    body: Option<Body>,
    signals: Arc<Signals>,
}

impl<Out: Serialize, In: DeserializeOwned> Tunnel<Out, In> {
    /// Also returns the stream to send, and the inlet for the stream that is received.
    pub fn new(read_timeout: Duration) -> Result<(Self, Departures, Inlet)> {
        let ((outbox, departures), (arrivals, incoming)) = (Outbox::new(), mpsc::unbounded());
        let signals =
            Arc::new(Signals { wakeup: Wakeup::new()?, beats: 0.into(), silent_beats: 0.into() });
        let (pulse, counters) = (outbox.pulse(), signals.clone());
        let heart = PeriodicTimer::start("potluck-heart", BEAT, move || {
            pulse();
            counters.beats.fetch_add(1, Ordering::Relaxed);
            counters.silent_beats.fetch_add(1, Ordering::Relaxed);
            counters.wakeup.notify();
        })?;
        let shelf = Shelf::new()?;
        let tunnel = Self {
            outbox,
            shelf: shelf.clone(),
            incoming,
            signals: signals.clone(),
            patience: read_timeout.div_duration_f32(BEAT).ceil() as u32,
            _heart: heart,
            messages: PhantomData,
        };
        Ok((tunnel, departures, Inlet { arrivals, shelf, body: None, signals }))
    }

    pub fn send(&self, message: &Out) -> Result<()> {
        let message =
            postcard::to_stdvec(message).map_err(|why| Error::internal(why.to_string()))?;
        let is_open = self.outbox.push(FlightData::new().with_app_metadata(message));
        is_open.then_some(()).ok_or_else(closed)
    }

    /// The body is read later: see [`Outbox::push_body`].
    pub fn send_with(&self, message: &Out, body: &View) -> Result<()> {
        self.outbox.push_body(body);
        self.send(message)
    }

    /// Becomes ready when there is something to [`receive`](Self::receive), and on each beat.
    pub fn poll(&self) -> PollFd<'_> {
        self.signals.wakeup.poll()
    }

    /// Call it after each wait. Says whether a beat has passed, and fails after too much silence.
    pub fn wake(&self) -> Result<bool> {
        self.signals.wakeup.reset();
        if self.signals.silent_beats.load(Ordering::Relaxed) > self.patience {
            return Err(Error::unavailable("the connection has gone silent"));
        }
        Ok(self.signals.beats.swap(0, Ordering::Relaxed) > 0)
    }

    pub fn receive(&mut self) -> Result<Option<(In, Option<Body>)>> {
        let Some(arrival) = self.incoming.next().now_or_never() else { return Ok(None) };
        let (message, body) = arrival.ok_or_else(closed)??;
        let message = postcard::from_bytes(&message);
        Ok(Some((
            message.map_err(|why| Error::invalid(format!("malformed message: {why}")))?,
            body,
        )))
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
            self.signals.silent_beats.store(0, Ordering::Relaxed);
            if let Err(error) = self.take(&packet) {
                self.deliver(Err(error));
                break;
            }
        }
        self.arrivals.close_channel();
        self.signals.wakeup.notify();
    }

    /// Keeps no part of the packet: while any is held, tonic copies each next one to new memory.
    fn take(&mut self, packet: &FlightData) -> Result<()> {
        let malformed = || Error::invalid("a block is not of its stated length");
        if !packet.data_body.is_empty() {
            let body = match &mut self.body {
                Some(body) => body,
                none => {
                    let len = packet.data_header[..].try_into().map_err(|_| malformed())?;
                    let lease = self.shelf.lease(u64::from_le_bytes(len))?;
                    let bytes = self.shelf.view(&lease, u64::from_le_bytes(len))?;
                    bytes.prepare_for_writing();
                    none.insert(Body { lease, bytes, filled: 0 })
                }
            };
            body.bytes.write(body.filled, &packet.data_body)?;
            body.filled += packet.data_body.len();
        }
        if !packet.app_metadata.is_empty() {
            let body = self.body.take();
            if body.as_ref().is_some_and(|body| body.filled < body.bytes.len()) {
                return Err(malformed());
            }
            self.deliver(Ok((Bytes::copy_from_slice(&packet.app_metadata), body)));
        }
        Ok(())
    }

    fn deliver(&self, arrival: Arrival) {
        let _ = self.arrivals.unbounded_send(arrival);
        self.signals.wakeup.notify();
    }
}
