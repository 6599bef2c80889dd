//! Regions of the arena, and the buffers that batches live in.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use potluck_shm::{
    Allocation, Allocator, Arena, BULK_BYTES, BufferPool, OwnedArena, Region, Uninherited, View,
};
use proptest::collection::vec;
use proptest::prelude::*;

const LARGE: usize = 1 << 20;

proptest! {
    #[test]
    fn live_regions_never_overlap(steps in vec((0..4, 0..1_000_u64, 0..100_usize), 0..100)) {
        let (allocator, mut live) = (Allocator::default(), Vec::<Allocation>::new());
        for (action, len, which) in steps {
            match (action, which.checked_rem(live.len())) {
                (0, Some(which)) => drop(live.remove(which)),
                (1, Some(which)) => {
                    let kept = len.min(live[which].region.len);
                    live[which].trim(len);
                    prop_assert_eq!(live[which].region.len, kept.next_multiple_of(64));
                }
                _ => {
                    live.push(allocator.allocate(len).unwrap());
                    let region = live[live.len() - 1].region;
                    prop_assert!(region.len >= len && region.offset.is_multiple_of(64));
                    prop_assert!(region.offset + region.len <= allocator.extent());
                }
            }
            live.retain(|allocation| allocation.region.len > 0);
            live.sort_by_key(|allocation| allocation.region.offset);
            let regions = || live.iter().map(|allocation| allocation.region);
            prop_assert!(regions().is_sorted_by(|a, b| a.offset + a.len <= b.offset));
            prop_assert_eq!(allocator.in_use(), regions().map(|region| region.len).sum::<u64>());
        }
        drop(live);
        let all = allocator.allocate(allocator.extent()).unwrap();
        prop_assert_eq!(all.region.offset, 0, "free space has not merged");
    }

    #[test]
    fn a_bulk_copy_moves_its_bytes_and_no_others(
        at in 1..200_usize, skew in 1..200_usize, len in 0..40_000_usize,
    ) {
        let mut arena = Arena::create().unwrap();
        arena.grow(BULK_BYTES as u64).unwrap();
        let view = arena.view(Region { offset: 0, len: BULK_BYTES as u64 }).unwrap();
        let bytes: Vec<_> = (0..len).map(|place| (place % 251 + 1) as u8).collect();
        view.write(at, &bytes).unwrap();
        let mut copy = vec![255; skew + len + 3];
        view.read_part(at - 1, &mut copy[skew..skew + len + 2], BULK_BYTES).unwrap();
        prop_assert!(copy[skew - 1..] == [&[255, 0], &bytes[..], &[0, 255]].concat());
    }
}

#[test]
fn freed_memory_is_reused_before_fresh_memory() {
    let allocator = Allocator::default();
    let [first, _second] = [4_096; 2].map(|len| allocator.allocate(len).unwrap());
    let freed = first.region;
    drop(first);
    assert_eq!((allocator.allocate(4_096).unwrap().region, allocator.extent()), (freed, 8_192));
}

#[test]
fn an_absurd_size_gets_no_region() {
    assert!([u64::MAX, 1 << 60].iter().all(|len| Allocator::default().allocate(*len).is_err()));
}

#[test]
fn an_attached_arena_follows_growth_and_old_views_stay_valid() {
    let mut owner = Arena::create().unwrap();
    let mut guest = Arena::attach(Uninherited::duplicate(&owner).unwrap()).unwrap();
    let (near, far) = (Region { offset: 0, len: 64 }, Region { offset: 1 << 26, len: 64 });
    owner.grow(64).unwrap();
    let early = guest.view(near).unwrap();
    assert!(guest.view(far).is_err());
    owner.grow(far.offset + far.len).unwrap();
    for (region, word) in [(near, 1_u64), (far, 2)] {
        owner.view(region).unwrap().write(0, &word.to_ne_bytes()).unwrap();
    }
    assert_eq!(guest.view(far).unwrap().load_word().unwrap(), 2);
    assert_eq!(early.load_word().unwrap(), 1);
    assert!(early.write(60, &[0; 8]).is_err() && early.read(usize::MAX, &mut [0]).is_err());
}

/// Fresh memory is zeroed, so a mark tells a reused buffer from a new one.
fn mark_and_drop(pool: &BufferPool, buffers: usize) {
    let mut buffers: Vec<_> = (0..buffers).map(|_| pool.take(LARGE).unwrap()).collect();
    buffers.iter_mut().for_each(|buffer| buffer.bytes_mut()[0] = 1);
}

#[test]
fn only_as_many_buffers_as_asked_for_are_reused_and_each_once() {
    let pool = BufferPool::default();
    pool.keep_at_least(2);
    mark_and_drop(&pool, 3);
    let mut buffers = [LARGE; 3].map(|len| pool.take(len).unwrap());
    assert_eq!(buffers.each_mut().map(|buffer| buffer.bytes_mut()[0]), [1, 1, 0]);
    assert_ne!(buffers[0].address(), buffers[1].address());
}

#[test]
fn a_buffer_is_reused_only_for_a_similar_size() {
    let pool = BufferPool::default();
    pool.keep_at_least(4);
    mark_and_drop(&pool, 1);
    for (len, is_reused) in [(LARGE + 1, false), (LARGE / 4, false), (LARGE / 2, true)] {
        let mut buffer = pool.take(len).unwrap();
        assert_eq!((buffer.len(), buffer.bytes_mut()[0] == 1), (len, is_reused));
        assert!(buffer.address().is_multiple_of(64));
    }
}

#[test]
fn a_buffer_outlives_its_pool() {
    let mut buffer = BufferPool::default().take(LARGE).unwrap();
    buffer.bytes_mut().fill(7);
    assert_eq!(buffer.bytes_mut()[LARGE - 1], 7);
}

#[test]
fn a_buffer_that_cannot_be_allocated_is_an_error() {
    assert!(BufferPool::default().take(usize::MAX).is_err());
}

fn resident_bytes(arena: &OwnedArena) -> u64 {
    std::fs::File::from(arena.as_fd().try_clone_to_owned().unwrap()).metadata().unwrap().blocks()
        * 512
}

fn filled(arena: &OwnedArena, len: usize, byte: u8) -> (Allocation, View) {
    let (allocation, view) = arena.allocate_mapped(len as u64).unwrap();
    view.write(0, &vec![byte; len]).unwrap();
    (allocation, view)
}

#[test]
fn pages_go_back_once_they_have_stayed_unused_and_not_while_they_are_reused() {
    let (arena, start) = (OwnedArena::new(Allocator::default()).unwrap(), Instant::now());
    let at = |tenths: u32| start + Duration::from_millis(100) * tenths;
    drop(filled(&arena, 20 * LARGE, 1));
    for tenths in 0..100 {
        arena.release_unused(at(tenths));
        let resident = resident_bytes(&arena) as usize;
        assert!(resident >= if tenths < 20 { 20 * LARGE } else { 2 * LARGE });
        drop(filled(&arena, 2 * LARGE, 2));
    }
    assert_eq!(resident_bytes(&arena) as usize, 2 * LARGE);
    let mut now = at(100);
    while now < at(150) {
        now += arena.release_unused(now);
    }
    assert_eq!(resident_bytes(&arena), 0);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]
    #[test]
    fn releasing_pages_spares_every_live_byte(
        steps in vec((0..3, 1..LARGE / 2, 0..100_usize, 0..1_500_u64), 0..40),
    ) {
        let (arena, mut now) = (OwnedArena::new(Allocator::default()).unwrap(), Instant::now());
        let mut live = Vec::new();
        for (action, len, which, pause) in steps {
            match (action, which.checked_rem(live.len())) {
                (0, Some(which)) => drop(live.remove(which)),
                _ => live.push(filled(&arena, len, 7)),
            }
            now += Duration::from_millis(pause);
            arena.release_unused(now);
        }
        for (_, view) in live {
            let mut bytes = vec![0; view.len()];
            view.read(0, &mut bytes).unwrap();
            prop_assert!(bytes == vec![7; view.len()]);
        }
    }
}
