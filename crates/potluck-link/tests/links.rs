use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use potluck_core::ErrorKind;
use potluck_link::{Link, ProtocolVersion, socket_pair};

const VERSION: ProtocolVersion = ProtocolVersion::of("these messages");
const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

fn pair(far_version: ProtocolVersion) -> (Link, Link) {
    let (near, far) = socket_pair().unwrap();
    (Link::new(near, VERSION).unwrap(), Link::new(far, far_version).unwrap())
}

#[test]
fn a_message_larger_than_the_socket_arrives_without_blocking() {
    let (mut near, mut far) = pair(VERSION);
    let sent = "x".repeat(4 << 20);
    near.queue(&sent).unwrap();
    near.flush().unwrap();
    assert!(near.backlog() > 0);
    let received = (0..10_000).find_map(|_| {
        near.flush().unwrap();
        far.receive::<String>(AT_ONCE).unwrap()
    });
    assert!(received == Some(sent) && near.backlog() == 0);
}

#[test]
fn descriptors_arrive_in_order_and_no_later_than_their_messages() {
    let (mut near, mut far) = pair(VERSION);
    // A file's length tells which one it is.
    let file = |len: usize| {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![0; len]).unwrap();
        file
    };
    for number in 0..20_usize {
        let files: Vec<_> = (0..number % 3).map(|place| file(2 * number + place)).collect();
        near.queue_with(&number, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>()).unwrap();
    }
    near.flush().unwrap();
    for number in 0..20_usize {
        assert_eq!(far.receive(Some(Duration::from_secs(10))).unwrap(), Some(number));
        for place in 0..number % 3 {
            let len = rustix::fs::fstat(far.descriptor().unwrap()).unwrap().st_size;
            assert_eq!(len as usize, 2 * number + place);
        }
    }
    assert_eq!(far.descriptor().unwrap_err().kind, ErrorKind::InvalidArgument);
}

#[test]
fn descriptors_that_no_message_claims_are_limited() {
    let (mut near, mut far) = pair(VERSION);
    let file = tempfile::tempfile().unwrap();
    let refusal = (0..200).find_map(|_| {
        near.queue_with(&(), &[file.as_fd()]).unwrap();
        near.flush().unwrap();
        far.receive::<()>(AT_ONCE).err()
    });
    assert!(refusal.unwrap().to_string().contains("descriptors without messages"));
}

#[test]
fn a_last_word_is_heard_before_the_loss() {
    let (mut near, mut far) = pair(VERSION);
    assert_eq!(far.receive::<u8>(AT_ONCE).unwrap(), None);
    near.queue(&7_u8).unwrap();
    near.flush().unwrap();
    drop(near);
    assert_eq!(far.receive::<u8>(None).unwrap(), Some(7));
    assert_eq!(far.receive::<u8>(None).unwrap_err().kind, ErrorKind::Unavailable);
}

#[test]
fn nothing_is_read_from_another_dialect() {
    let (mut near, mut far) = pair(ProtocolVersion::of("other messages"));
    near.queue(&7_u8).unwrap();
    near.flush().unwrap();
    assert_eq!(far.receive::<u8>(None).unwrap_err().kind, ErrorKind::InvalidArgument);
}
