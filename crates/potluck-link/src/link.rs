//! One end of a connection. Nothing here blocks, except the calls that say they wait.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use potluck_core::{Error, Result};
use potluck_shm::{Doing, Uninherited, no_fork, peer_uid};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frame::{self, Decoder, ProtocolVersion};
use crate::{Process, wait_for};

/// The most descriptors that one write carries, and that may wait unclaimed.
const MAX_DESCRIPTORS: usize = 128;
const READ_BYTES: usize = 64 << 10;

/// Two connected sockets.
pub fn socket_pair() -> Result<(Uninherited, Uninherited)> {
    no_fork(|adopt| {
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .map(|(a, b)| (adopt(a), adopt(b)))
    })
    .doing("create a socket")
}

/// Errors are `Unavailable` when the peer is gone, and `InvalidArgument` when it misbehaves.
#[derive(Debug)]
pub struct Link {
    socket: Uninherited,
    incoming: Decoder,
    received: VecDeque<Uninherited>,
    outgoing: Vec<u8>,
    written: usize,
    /// The descriptors to send. They go with the next bytes that are written, so each arrives no
    /// later than its message.
    attached: Vec<Uninherited>,
}

fn gone() -> Error {
    Error::unavailable("the connection was closed")
}

impl Link {
    /// Takes a connected socket, provided that this user is at its other end.
    pub fn new(socket: Uninherited, version: ProtocolVersion) -> Result<Self> {
        let uid = peer_uid(socket.as_fd()).doing("identify a peer")?;
        if uid != rustix::process::geteuid().as_raw() {
            return Err(Error::invalid(format!("the socket belongs to another user (uid {uid})")));
        }
        Ok(Self {
            socket,
            incoming: Decoder::new(version),
            received: VecDeque::new(),
            outgoing: version.greeting(),
            written: 0,
            attached: Vec::new(),
        })
    }

    /// Queues a message until the next [`flush`](Self::flush).
    pub fn queue(&mut self, message: &impl Serialize) -> Result<()> {
        frame::encode(message, &mut self.outgoing)
    }

    /// Queues a message whose receiver gets `fds` from [`descriptor`](Self::descriptor).
    pub fn queue_with(&mut self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let copies: std::io::Result<Vec<_>> = fds.iter().map(Uninherited::duplicate).collect();
        let copies = copies.doing("pass a descriptor")?;
        self.queue(message)?;
        self.attached.extend(copies);
        Ok(())
    }

    /// Queues a message that comes with a handle on this process, and then with `fds`. Its
    /// receiver takes the handle from [`process`](Self::process).
    pub fn introduce(&mut self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.queue_with(message, &[&[Process::current()?.as_fd()], fds].concat())
    }

    /// How many bytes are queued and not yet written.
    pub fn backlog(&self) -> usize {
        self.outgoing.len() - self.written
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self) -> Result<()> {
        while self.backlog() > 0 {
            let mut bytes = &self.outgoing[self.written..];
            if self.attached.len() > 2 {
                // The receiver takes at most two descriptors in one read, and a write needs at
                // least one byte to carry them.
                bytes = &bytes[..1];
            }
            let fds: Vec<_> = self.attached.iter().take(2).map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&fds));
            }
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, flags) {
                Ok(len) => {
                    self.written += len;
                    self.attached.drain(..self.attached.len().min(2));
                }
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => {}
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => return Err(gone()),
                Err(cause) => return Err(cause).doing("write to a socket"),
            }
        }
        self.written = 0;
        self.outgoing.clear();
        self.outgoing.shrink_to(1 << 20);
        Ok(())
    }

    /// Reads once from the socket. Follow it with [`pop`](Self::pop) until that gives `None`.
    pub fn fill(&mut self) -> Result<()> {
        thread_local! {
            static SCRATCH: std::cell::RefCell<Vec<u8>> = vec![0; READ_BYTES].into();
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let read = no_fork(|adopt| {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
                let mut control = RecvAncillaryBuffer::new(&mut space);
                let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
                let into = &mut [IoSliceMut::new(scratch)];
                let read = rustix::net::recvmsg(&self.socket, into, &mut control, flags);
                for message in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(fds) = message {
                        self.received.extend(fds.map(&mut *adopt));
                    }
                }
                read
            });
            match read {
                Ok(read) if read.flags.contains(ReturnFlags::CTRUNC) => {
                    Err(Errno::MFILE).doing("receive a descriptor")
                }
                Ok(_) if self.received.len() > MAX_DESCRIPTORS => {
                    Err(Error::invalid("the peer sent descriptors without messages"))
                }
                Ok(read) if read.bytes == 0 => Err(gone()),
                Ok(read) => {
                    self.incoming.push(&scratch[..read.bytes]);
                    Ok(())
                }
                Err(Errno::AGAIN | Errno::INTR) => Ok(()),
                Err(Errno::CONNRESET) => Err(gone()),
                Err(cause) => Err(cause).doing("read from a socket"),
            }
        })
    }

    /// The next message that has arrived whole.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.incoming.pop()
    }

    /// The next descriptor that came with a message.
    pub fn descriptor(&mut self) -> Result<Uninherited> {
        self.received.pop_front().ok_or_else(|| Error::invalid("a message lacks its descriptor"))
    }

    /// The next descriptor, as a handle on a process.
    pub fn process(&mut self) -> Result<Process> {
        self.descriptor().map(Process::from)
    }

    /// What to wait for before calling `flush` and `fill` again.
    pub fn interest(&self) -> PollFlags {
        if self.backlog() > 0 { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
    }

    /// Flushes, and waits up to `timeout` for one read. Says whether the socket became ready.
    pub fn exchange(&mut self, timeout: Option<Duration>) -> Result<bool> {
        // A peer that has hung up may have said why, so it is left to reading to report that.
        if let Err(error) = self.flush()
            && error.kind != potluck_core::ErrorKind::Unavailable
        {
            return Err(error);
        }
        let mut fds = [PollFd::new(&self.socket, self.interest())];
        wait_for(&mut fds, timeout)?;
        if fds[0].revents().is_empty() { Ok(false) } else { self.fill().map(|()| true) }
    }

    /// Flushes, and waits for the next message. `None` means that `timeout` passed.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Option<Duration>) -> Result<Option<T>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let mut expired = false;
        loop {
            let message = self.pop()?;
            if message.is_some() || expired {
                // A socket that cannot be written to is reported by the next read.
                let _ = self.flush();
                return Ok(message);
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            expired = left == Some(Duration::ZERO);
            self.exchange(left)?;
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
