//! Any chunks give an error or the block that their headers state, and a claim takes no memory.

#![no_main]

use libfuzzer_sys::fuzz_target;
use potluck_link::chunks::{Assembler, header};
use potluck_shm::{Allocator, OwnedArena};

type Input<'a> = (Result<u8, &'a [u8]>, &'a [u8], bool);

// Each chunk has a short length or any bytes as its header, and may be the last of its block.
fuzz_target!(|chunks: Vec<Input>| {
    let allocator = Allocator::default();
    let mut assembler = Assembler::new(OwnedArena::new(allocator.clone()).unwrap());
    let (mut sent, mut headers) = (Vec::new(), Vec::new());
    for (stated, chunk, is_last) in chunks {
        let stated = stated.map_or_else(<[u8]>::to_vec, |len| header(len.into()).into());
        if assembler.push(&stated, chunk).is_err() {
            break;
        }
        sent.extend_from_slice(chunk);
        headers.push(stated);
        if is_last {
            let is_whole = headers.drain(..).all(|stated| stated == header(sent.len()));
            let body = assembler.finish();
            assert_eq!(body.is_ok(), is_whole);
            let Ok(Some(body)) = body else { break };
            let mut received = vec![0; body.bytes.len()];
            body.bytes.read(0, &mut received).unwrap();
            assert_eq!(received, std::mem::take(&mut sent));
        }
    }
    drop(assembler);
    assert_eq!(allocator.in_use(), 0);
});
