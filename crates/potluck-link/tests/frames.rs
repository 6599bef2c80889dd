use potluck_core::{ErrorKind, Result};
use potluck_link::ProtocolVersion;
use potluck_link::frame::{Decoder, MAX_MESSAGE_BYTES, encode};
use proptest::collection::vec;
use proptest::prelude::*;

const VERSION: ProtocolVersion = ProtocolVersion::of("these messages");

fn first_message(parts: &[&[u8]]) -> Result<Option<String>> {
    let mut decoder = Decoder::new(VERSION);
    decoder.push(&parts.concat());
    decoder.pop()
}

fn assert_refused(parts: &[&[u8]], why: &str) {
    let error = first_message(parts).unwrap_err();
    assert!(error.kind == ErrorKind::InvalidArgument && error.to_string().contains(why), "{error}");
}

proptest! {
    #[test]
    fn messages_arrive_whole_however_they_are_split(
        sent in vec(vec(any::<u32>(), 0..30), 0..10),
        piece in 1..50_usize,
    ) {
        let mut bytes = VERSION.greeting();
        sent.iter().for_each(|message| encode(message, &mut bytes).unwrap());
        let (mut decoder, mut received) = (Decoder::new(VERSION), Vec::new());
        for piece in bytes.chunks(piece) {
            decoder.push(piece);
            received.extend(std::iter::from_fn(|| decoder.pop::<Vec<u32>>().unwrap()));
        }
        prop_assert_eq!(received, sent);
    }
}

#[test]
fn a_wrong_greeting_is_refused_at_its_first_wrong_byte() {
    assert_refused(&[b"G"], "not this version");
    assert_refused(&[&ProtocolVersion::of("other messages").greeting()], "not this version");
    assert_eq!(first_message(&[b"potl"]).unwrap(), None);
}

#[test]
fn an_oversized_frame_is_refused_before_its_body() {
    let (greeting, limit) = (VERSION.greeting(), MAX_MESSAGE_BYTES as u32);
    assert_refused(&[&greeting, &(limit + 1).to_le_bytes()], "over the limit");
    assert_eq!(first_message(&[&greeting, &limit.to_le_bytes()]).unwrap(), None);
}

#[test]
fn a_body_must_be_exactly_one_message() {
    let (greeting, three) = (VERSION.greeting(), 3_u32.to_le_bytes());
    assert_eq!(first_message(&[&greeting, &three, b"\x02ab"]).unwrap().unwrap(), "ab");
    assert_refused(&[&greeting, &three, b"\x01ab"], "trailing bytes");
    assert_refused(&[&greeting, &three, b"\x7fab"], "malformed");
}
