//! One end of a Flight exchange, for a thread that waits in `poll`.
//!
//! A message is a `FlightData`'s `app_metadata`. Its body goes ahead of it in chunks, so that a
//! slow network still shows signs of life. An empty `FlightData` is a heartbeat.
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
use potluck_hub::client::BEAT;
use potluck_link::Bell;
use potluck_link::frame::MAX_MESSAGE_BYTES;
use potluck_shm::{BufferPool, View};
use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

const CHUNK_BYTES: usize = 256 << 10;
/// The largest gRPC message: a control message and its envelope.
pub const MAX_PACKET_BYTES: usize = MAX_MESSAGE_BYTES + 1024;
/// HTTP/2's defaults suit small requests, and would keep a fast link idle.
pub const FRAME_BYTES: u32 = 1 << 20;
pub const FLOW_WINDOW_BYTES: u32 = 32 << 20;

/// The bytes of a block, as they arrived.
#[derive(Debug, Default)]
pub struct Body(Vec<Bytes>);

impl Body {
    pub fn len(&self) -> u64 {
        self.0.iter().map(|chunk| chunk.len() as u64).sum()
    }

    pub fn write_to(&self, block: &View) -> Result<()> {
        block.prepare_for_writing();
        let write = |at, chunk: &Bytes| block.write(at, chunk).map(|()| at + chunk.len());
        self.0.iter().try_fold(0, write).map(drop)
    }
}

pub struct Tunnel<Out, In> {
    outgoing: UnboundedSender<FlightData>,
    incoming: UnboundedReceiver<(Bytes, Body)>,
    signals: Arc<Signals>,
    patience: u32,
    buffers: BufferPool,
    _heart: PeriodicTimer,
    messages: PhantomData<fn(Out) -> In>,
}

/// The counters publish nothing but themselves, so relaxed access is enough.
struct Signals {
    bell: Bell,
    beats: AtomicU32,
    /// Counted, not timed: a process that was itself stopped must not blame the other end.
    silent_beats: AtomicU32,
}

/// Carries what the network brings into a [`Tunnel`].
pub struct Inlet {
    arrivals: UnboundedSender<(Bytes, Body)>,
    signals: Arc<Signals>,
}

impl<Out: Serialize, In: DeserializeOwned> Tunnel<Out, In> {
    /// Also returns the stream to send, and the inlet for the stream that is received.
    pub fn new(read_timeout: Duration) -> Result<(Self, UnboundedReceiver<FlightData>, Inlet)> {
        let ((outgoing, departures), (arrivals, incoming)) = (mpsc::unbounded(), mpsc::unbounded());
        let signals =
            Arc::new(Signals { bell: Bell::new()?, beats: 0.into(), silent_beats: 0.into() });
        let (pulse, counters) = (outgoing.clone(), signals.clone());
        let heart = PeriodicTimer::start("potluck-heart", BEAT, move || {
            let _ = pulse.unbounded_send(FlightData::default());
            counters.beats.fetch_add(1, Ordering::Relaxed);
            counters.silent_beats.fetch_add(1, Ordering::Relaxed);
            counters.bell.ring();
        })?;
        let buffers = BufferPool::default();
        buffers.keep_at_least(FLOW_WINDOW_BYTES as usize / CHUNK_BYTES);
        let tunnel = Self {
            outgoing,
            incoming,
            signals: signals.clone(),
            patience: read_timeout.div_duration_f32(BEAT).ceil() as u32,
            buffers,
            _heart: heart,
            messages: PhantomData,
        };
        Ok((tunnel, departures, Inlet { arrivals, signals }))
    }

    pub fn send(&self, message: &Out) -> Result<()> {
        let message =
            postcard::to_stdvec(message).map_err(|why| Error::internal(why.to_string()))?;
        self.push(FlightData::new().with_app_metadata(message))
    }

    /// The body is copied at once, so its region may be reused when this returns.
    pub fn send_with(&self, message: &Out, body: &View) -> Result<()> {
        for at in (0..body.len()).step_by(CHUNK_BYTES) {
            let mut chunk = self.buffers.take(CHUNK_BYTES.min(body.len() - at))?;
            body.read(at, chunk.bytes_mut())?;
            self.push(FlightData::new().with_data_body(Bytes::from_owner(chunk)))?;
        }
        self.send(message)
    }

    fn push(&self, packet: FlightData) -> Result<()> {
        self.outgoing.unbounded_send(packet).map_err(|_| closed())
    }

    /// Becomes ready when there is something to [`receive`](Self::receive), and on each beat.
    pub fn poll(&self) -> PollFd<'_> {
        self.signals.bell.poll()
    }

    /// Call it after each wait. Says whether a beat has passed, and fails after too much silence.
    pub fn wake(&self) -> Result<bool> {
        self.signals.bell.silence();
        if self.signals.silent_beats.load(Ordering::Relaxed) > self.patience {
            return Err(Error::unavailable("the connection has gone silent"));
        }
        Ok(self.signals.beats.swap(0, Ordering::Relaxed) > 0)
    }

    pub fn receive(&mut self) -> Result<Option<(In, Body)>> {
        let Some(arrival) = self.incoming.next().now_or_never() else { return Ok(None) };
        let (message, body) = arrival.ok_or_else(closed)?;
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
    pub async fn pump(self, mut packets: impl Stream<Item = Result<FlightData, Status>> + Unpin) {
        let mut body = Body::default();
        while !self.arrivals.is_closed() {
            // A peer that has vanished sends nothing, not even the end of its stream.
            let Ok(packet) = tokio::time::timeout(5 * BEAT, packets.next()).await else { continue };
            let Some(Ok(FlightData { app_metadata, data_body, .. })) = packet else { break };
            self.signals.silent_beats.store(0, Ordering::Relaxed);
            body.0.extend(Some(data_body).filter(|chunk| !chunk.is_empty()));
            if !app_metadata.is_empty() {
                let _ = self.arrivals.unbounded_send((app_metadata, std::mem::take(&mut body)));
                self.signals.bell.ring();
            }
        }
        self.arrivals.close_channel();
        self.signals.bell.ring();
    }
}
