//! The choice of instructions, and the operations that a compiler does not vectorise by itself.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
mod lanes;
pub mod portable;

pub use lanes::{Block, LANES, WEIGHT_BITS};

/// Compiles a function twice, and runs the AVX2 version on a CPU that has it. In the body,
/// `blocks` names the matching module. What the body calls must be `#[inline(always)]` to gain.
macro_rules! vectorized {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?
        $body:block
    ) => {
        $(#[$attribute])*
        #[allow(unsafe_code, unused_imports)]
        $visibility fn $name($($argument: $kind),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
                #[target_feature(enable = "avx2,bmi2")]
                fn with_avx2($($argument: $kind),*) $(-> $result)? {
                    use crate::blocks::avx2 as blocks;
                    $body
                }
                // SAFETY: the CPU has both sets of instructions.
                return unsafe { with_avx2($($argument),*) };
            }
            use crate::blocks::portable as blocks;
            $body
        }
    };
}
pub(crate) use vectorized;

/// Computes each lane by itself.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    vectorized!(
        fn weighted_sum(terms: &[Block], weights: &[i32]) -> Block {
            blocks::weighted_sum(terms.iter().copied(), weights)
        }
    );

    vectorized!(
        fn transposed(square: &[Block; LANES]) -> [Block; LANES] {
            let mut turned = [[0; LANES]; LANES];
            blocks::transpose(square, &mut turned);
            turned
        }
    );

    vectorized!(
        fn stretched(block: Block) -> [Block; 2] {
            let (integers, floats) = (blocks::integers(block), blocks::floats(block));
            [
                blocks::bytes(each_lane(|lane| integers[lane] * 3 - 99)),
                blocks::whole_bytes(each_lane(|lane| floats[lane] * 3.0 - 98.25)),
            ]
        }
    );

    proptest! {
        #[test]
        fn every_cpu_gives_the_portable_result(
            square: [Block; LANES],
            weights in prop::collection::vec(-(1 << 19)..1 << 20, 0..8),
        ) {
            prop_assert_eq!(
                weighted_sum(&square, &weights),
                portable::weighted_sum(square.into_iter(), &weights)
            );
            let expected = portable::integers(square[0]).map(|value| value * 3 - 99);
            prop_assert_eq!(stretched(square[0]), [portable::bytes(expected); 2]);
            let mut turned = [[0; LANES]; LANES];
            portable::transpose(&square, &mut turned);
            prop_assert_eq!(transposed(&square), turned);
        }
    }
}
