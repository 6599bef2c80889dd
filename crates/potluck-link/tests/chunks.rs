//! Blocks that arrive in chunks, with true headers and with false ones.

use std::os::fd::AsFd;

use potluck_link::chunks::{Assembler, header};
use potluck_shm::{Allocator, OwnedArena};
use proptest::collection::vec;
use proptest::prelude::*;

fn assembler() -> (Assembler, OwnedArena) {
    let arena = OwnedArena::new(Allocator::default()).unwrap();
    (Assembler::new(arena.clone()), arena)
}

proptest! {
    #[test]
    fn a_block_arrives_only_if_every_header_is_true(
        bytes in vec(any::<u8>(), 1..300),
        size in 1..100_usize,
        lie in proptest::option::of((0..5_usize, prop_oneof![
            vec(any::<u8>(), 0..10),
            (0..300_usize).prop_map(|len| header(len).into()),
        ])),
    ) {
        let (mut assembler, _) = assembler();
        let (truth, mut is_true) = (header(bytes.len()).to_vec(), true);
        let pushed = bytes.chunks(size).enumerate().try_for_each(|(number, chunk)| {
            let stated = lie.as_ref().filter(|(at, _)| *at == number).map_or(&truth, |lie| &lie.1);
            is_true &= *stated == truth;
            assembler.push(stated, chunk)
        });
        let body = pushed.and_then(|()| assembler.finish());
        prop_assert_eq!(body.is_ok(), is_true);
        if let Ok(body) = body {
            let (body, mut received) = (body.unwrap().bytes, vec![0; bytes.len()]);
            body.read(0, &mut received).unwrap();
            prop_assert_eq!((body.len(), received), (bytes.len(), bytes));
        }
    }
}

#[test]
fn a_claimed_length_takes_no_memory() {
    let (mut assembler, arena) = assembler();
    assembler.push(&header(1 << 30), &[1; 100]).unwrap();
    assert!(rustix::fs::fstat(arena.as_fd()).unwrap().st_blocks * 512 <= 4 << 20);
    assert!(assembler.finish().is_err());
    assert!(assembler.push(&[255; 8], &[1]).is_err());
}
