//! Any bytes on a socket give messages or an error, and the same ones however they are split.

#![no_main]

use libfuzzer_sys::fuzz_target;
use potluck_hub::protocol::{ToHub, ToTrainer, ToWorker, VERSION};
use potluck_link::frame::{Decoder, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The messages, encoded again because NaN equals nothing, and whether the stream was sound.
fn decode<T: Serialize + DeserializeOwned>(stream: &[u8], piece: usize) -> (Vec<u8>, bool) {
    let (mut decoder, mut messages) = (Decoder::new(VERSION), VERSION.greeting());
    for piece in stream.chunks(piece) {
        decoder.push(piece);
        while let Some(message) = decoder.pop::<T>().transpose() {
            let Ok(message) = message else { return (messages, false) };
            encode(&message, &mut messages).unwrap();
        }
    }
    (messages, true)
}

fn check<T: Serialize + DeserializeOwned>(stream: &[u8], piece: usize) {
    let whole = decode::<T>(stream, usize::MAX);
    assert_eq!(decode::<T>(stream, piece), whole);
    assert_eq!(decode::<T>(&whole.0, piece), (whole.0, true));
}

fuzz_target!(|data: &[u8]| {
    let [start, piece, rest @ ..] = data else { return };
    // Given a valid greeting, or a length too, the fuzzer spends its time further in.
    let stream = match start % 3 {
        0 => rest.to_vec(),
        1 => [&VERSION.greeting(), rest].concat(),
        _ => [&VERSION.greeting(), &(rest.len() as u32).to_le_bytes()[..], rest].concat(),
    };
    let piece = usize::from(*piece) + 1;
    check::<ToHub>(&stream, piece);
    check::<ToTrainer>(&stream, piece);
    check::<ToWorker>(&stream, piece);
});
