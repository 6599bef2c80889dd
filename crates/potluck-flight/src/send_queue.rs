//! What waits to be sent through a tunnel.
//!
//! A body stays in shared memory until the network has room, and is then read a chunk at a time.
//! So it passes through the cache once, and a slow network costs no memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

use arrow_flight::FlightData;
use bytes::Bytes;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use potluck_link::chunks;
use potluck_shm::{BufferPool, View};

/// The size of an HTTP/2 frame. The default suits small requests, and is slow for blocks.
pub const FRAME_BYTES: u32 = 1 << 20;
/// With its envelope, a chunk fills one frame.
const CHUNK_BYTES: usize = FRAME_BYTES as usize - 1024;

pub type Packets = BoxStream<'static, FlightData>;

/// A place in the queue.
#[derive(Clone, Copy)]
pub struct Mark(u64);

enum Entry {
    Packet(FlightData),
    Chunk { body: View, at: usize },
}

#[derive(Default)]
struct ReadState {
    chunks_read: AtomicU64,
    is_abandoned: AtomicBool,
}

/// Drop the queue before the regions of its bodies are freed. The bodies that have not been read by
/// then are not sent.
pub struct SendQueue {
    entries: UnboundedSender<Entry>,
    chunks_queued: AtomicU64,
    read_state: Arc<ReadState>,
}

impl SendQueue {
    pub fn new() -> (Self, Packets) {
        let (entries, queued) = mpsc::unbounded();
        let read_state = Arc::<ReadState>::default();
        let (buffers, theirs) = (BufferPool::default(), read_state.clone());
        buffers.keep_at_least(1);
        let packets = queued.map(move |entry| match entry {
            Entry::Packet(packet) => Some(packet),
            Entry::Chunk { body, at } => theirs.read(&body, at, &buffers),
        });
        let packets = packets.take_while(|packet| future::ready(packet.is_some()));
        let queue = Self { entries, chunks_queued: 0.into(), read_state };
        (queue, packets.flat_map(stream::iter).boxed())
    }

    /// Queues a packet. Returns false if the stream has closed.
    pub fn push(&self, packet: FlightData) -> bool {
        self.entries.unbounded_send(Entry::Packet(packet)).is_ok()
    }

    /// The region must not be reused until a later [`mark`](Self::mark) has been passed.
    pub fn push_body(&self, body: &View) {
        for at in (0..body.len()).step_by(CHUNK_BYTES) {
            self.chunks_queued.fetch_add(1, Ordering::Relaxed);
            // If the stream has closed, pushing the packet that follows this body reports it.
            let _ = self.entries.unbounded_send(Entry::Chunk { body: body.clone(), at });
        }
    }

    /// Returns a function that sends an empty packet each time it is called.
    pub fn heartbeat(&self) -> impl Fn() + Send + 'static {
        let entries = self.entries.clone();
        move || drop(entries.unbounded_send(Entry::Packet(FlightData::default())))
    }

    pub fn mark(&self) -> Mark {
        Mark(self.chunks_queued.load(Ordering::Relaxed))
    }

    /// Whether all bodies that were queued before the mark have been read.
    pub fn has_passed(&self, mark: Mark) -> bool {
        // Acquire, so that those reads come before the reuse of their regions.
        self.read_state.chunks_read.load(Ordering::Acquire) >= mark.0
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        self.read_state.is_abandoned.store(true, Ordering::SeqCst);
    }
}

impl ReadState {
    fn read(&self, body: &View, at: usize, buffers: &BufferPool) -> Option<FlightData> {
        let mut chunk = buffers.take(CHUNK_BYTES.min(body.len() - at)).ok()?;
        body.read(at, chunk.bytes_mut()).ok()?;
        self.chunks_read.fetch_add(1, Ordering::Release);
        // This is checked after the read. If the queue has not been dropped by now, then the region
        // was still allocated while it was read.
        fence(Ordering::SeqCst);
        let is_intact = !self.is_abandoned.load(Ordering::SeqCst);
        let data_header = Bytes::copy_from_slice(&chunks::header(body.len()));
        let data_body = Bytes::from_owner(chunk);
        is_intact.then(|| FlightData { data_header, data_body, ..FlightData::default() })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use potluck_shm::{Arena, Region};

    use super::*;

    fn body(len: usize) -> View {
        let mut arena = Arena::create().unwrap();
        arena.grow(len as u64).unwrap();
        let view = arena.view(Region { offset: 0, len: len as u64 }).unwrap();
        view.write(0, &vec![7; len]).unwrap();
        view
    }

    #[test]
    fn a_mark_is_passed_with_the_last_chunk_before_it() {
        let (queue, mut packets) = SendQueue::new();
        queue.push_body(&body(CHUNK_BYTES + 5));
        let mark = queue.mark();
        queue.push_body(&body(1));
        for (len, has_passed) in [(CHUNK_BYTES, false), (5, true)] {
            let packet = packets.next().now_or_never().flatten().unwrap();
            assert_eq!(packet.data_body, vec![7; len]);
            assert_eq!(queue.has_passed(mark), has_passed);
        }
    }

    #[test]
    fn an_abandoned_queue_sends_nothing_from_its_first_unread_body_on() {
        let (queue, packets) = SendQueue::new();
        let said = |text: &'static str| FlightData::new().with_app_metadata(text);
        queue.push(said("before"));
        queue.push_body(&body(10));
        queue.push(said("names the body"));
        drop(queue);
        assert_eq!(packets.collect::<Vec<_>>().now_or_never().unwrap(), [said("before")]);
    }
}
