//! The peer loop and the watchdog, on real sockets and processes.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use potluck_core::{ErrorKind, Result};
use potluck_link::{
    Link, Patience, PeerId, Peers, Process, ProtocolVersion, Watchdog, socket_pair,
};

const VERSION: ProtocolVersion = ProtocolVersion::of("these messages");

fn connected() -> (Peers, PeerId, Link) {
    let (near, far) = socket_pair().unwrap();
    let mut peers = Peers::new(VERSION, None).unwrap();
    let id = peers.add(near).unwrap();
    (peers, id, Link::new(far, VERSION).unwrap())
}

fn next(peers: &mut Peers) -> (PeerId, Result<String>) {
    let round = |_| peers.pop().or_else(|| peers.wait(Duration::MAX).ok().and(None));
    (0..30).find_map(round).expect("nothing happened")
}

/// A process that lives until it is killed or its `Child` is dropped.
fn idle_process() -> Child {
    Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
}

#[test]
fn the_last_message_of_a_peer_comes_before_its_loss_even_if_a_write_failed() {
    let (mut peers, id, mut far) = connected();
    far.queue(&"goodbye").and_then(|()| far.flush()).unwrap();
    drop(far);
    peers.send(id, |link| link.queue(&"too late"));
    assert_eq!(next(&mut peers), (id, Ok("goodbye".into())));
    assert_eq!(next(&mut peers).1.unwrap_err().kind, ErrorKind::Unavailable);
    peers.remove(id);
    assert!(peers.pop::<String>().is_none() && peers.is_empty());
}

#[test]
fn the_end_of_a_process_is_reported_after_hanging_up_on_it() {
    let ((mut peers, id, mut far), mut child) = (connected(), idle_process());
    far.queue_with(&"hello", &[Process::open(child.id()).unwrap().as_fd()]).unwrap();
    far.flush().unwrap();
    next(&mut peers).1.and_then(|_| peers.identify(id)).unwrap();
    peers.hang_up(id);
    child.kill().unwrap();
    assert_eq!(next(&mut peers).1.unwrap_err().message, "its process ended");
    assert_eq!(child.wait().unwrap().signal(), Some(9));
}

#[test]
fn a_message_larger_than_the_socket_is_sent_as_room_appears() {
    let (mut peers, id, mut far) = connected();
    // A peer that has not introduced itself would be dropped after a few seconds.
    far.introduce(&"hello", &[]).and_then(|()| far.flush()).unwrap();
    next(&mut peers).1.and_then(|_| peers.identify(id)).unwrap();
    let sent = "x".repeat(4 << 20);
    peers.send(id, |link| link.queue(&sent));
    let received = (0..10_000).find_map(|_| {
        peers.wait(Duration::ZERO).unwrap();
        assert!(peers.pop::<String>().is_none());
        far.receive::<String>(Some(Duration::ZERO)).unwrap()
    });
    assert!(received == Some(sent));
}

#[test]
fn a_number_that_is_taken_or_out_of_range_is_refused() {
    let (mut peers, id, _far) = connected();
    for id in [0, id, u64::MAX] {
        let (near, _far) = socket_pair().unwrap();
        assert!(peers.insert(id, Link::new(near, VERSION).unwrap()).is_err());
    }
}

#[test]
fn a_watchdog_counts_only_unanswered_beats_in_a_row() {
    let patience = Patience { subject: "it", beat: Duration::ZERO, first_beats: 3, later_beats: 1 };
    let allowed = |watchdog: &mut Watchdog| {
        watchdog.heard();
        (0..10).try_for_each(|_| watchdog.beat(false)).unwrap();
        (0..10).take_while(|_| watchdog.beat(true).is_ok()).count()
    };
    let mut watchdog = Watchdog::new(patience, None);
    assert_eq!(allowed(&mut watchdog), 3);
    watchdog.process = Some(Process::current().unwrap());
    assert_eq!(allowed(&mut watchdog), 1);
}
