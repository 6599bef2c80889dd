use std::collections::BTreeSet;

use potluck_core::planner::{Needs, draw};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use rand::SeedableRng;
use rand::rngs::SmallRng;

fn needs(indices: impl IntoIterator<Item = u32>) -> Needs {
    let mut bitmap = Vec::new();
    for index in indices {
        bitmap.resize(bitmap.len().max(index as usize / 8 + 1), 0);
        bitmap[index as usize / 8] |= 1 << (index % 8);
    }
    Needs::from_bitmap(&bitmap)
}

fn rng() -> SmallRng {
    SmallRng::seed_from_u64(0)
}

proptest! {
    #[test]
    fn needs_behave_as_a_set(
        mut set in btree_set(0..200_u32, 0..40),
        changes in vec((prop::bool::weighted(0.2), 0..220_u32), 0..600),
    ) {
        let mut needs = needs(set.iter().copied());
        for (is_insertion, index) in changes {
            if is_insertion {
                needs.insert(index);
                set.insert(index);
            } else {
                prop_assert_eq!(needs.remove(index), set.remove(&index));
            }
            prop_assert_eq!((needs.len(), needs.is_empty()), (set.len(), set.is_empty()));
        }
        prop_assert!((0..300).all(|index| needs.contains(index) == set.contains(&index)));
        let mut all = draw(&needs, &[], 300, &mut rng());
        all.sort_unstable();
        prop_assert_eq!(all, Vec::from_iter(set));
    }

    #[test]
    fn a_draw_is_distinct_and_lacked_by_its_lead(
        lead in btree_set(0..500_u32, 0..200),
        company in vec(btree_set(0..500_u32, 0..200), 0..4),
        rows in 1..40_usize,
    ) {
        let company: Vec<_> = company.into_iter().map(needs).collect();
        let company: Vec<_> = company.iter().collect();
        let drawn = draw(&needs(lead.iter().copied()), &company, rows, &mut rng());
        let distinct = BTreeSet::from_iter(drawn.iter().copied());
        prop_assert_eq!((drawn.len(), distinct.len()), (rows.min(lead.len()), drawn.len()));
        prop_assert!(distinct.is_subset(&lead));
    }
}

#[test]
fn nested_needs_are_all_served_however_small_the_innermost() {
    let (half, few) = (needs(0..500_000), needs(1_000..1_040));
    let drawn = draw(&needs(0..1_000_000), &[&half, &few], 32, &mut rng());
    assert_eq!(drawn.len(), 32);
    assert!(drawn.iter().all(|index| few.contains(*index)));
}

#[test]
fn company_that_cannot_be_served_together_is_served_by_priority() {
    let (all, low, high) = (needs(0..2_000), needs(0..1_000), needs(1_000..2_000));
    assert!(draw(&all, &[&low, &high], 32, &mut rng()).iter().all(|index| *index < 1_000));
    assert!(draw(&all, &[&high, &low], 32, &mut rng()).iter().all(|index| *index >= 1_000));
}

#[test]
fn a_block_is_not_narrowed_to_less_than_its_size() {
    assert_eq!(draw(&needs(0..100), &[&needs(95..200)], 32, &mut rng()).len(), 32);
}

#[test]
fn dense_and_sparse_needs_are_drawn_evenly() {
    const DRAWS: usize = 5_000;
    for spacing in [1, 100] {
        let (lead, mut rng) = (needs((0..50).map(|n| n * spacing)), rng());
        let mut counts = [0; 50];
        for index in (0..DRAWS).flat_map(|_| draw(&lead, &[], 5, &mut rng)) {
            counts[(index / spacing) as usize] += 1;
        }
        // The mean is 500, and the standard deviation 21.
        assert!(counts.iter().all(|count| (400..600).contains(count)), "{counts:?}");
    }
}
