//! Copies that bypass the CPU's cache.
//!
//! A batch is written long before it is read, so its memory is not in the cache. An ordinary store
//! first fetches the line that it is about to overwrite; a streaming store does not. `memcpy` uses
//! streaming stores only for copies of hundreds of megabytes, and cannot know that a row is part of
//! something larger.

/// Anything smaller may still be in a core's own cache when it is read.
pub const BULK_BYTES: usize = 2 << 20;

/// Copies `len` bytes, which are part of a destination of `whole` bytes.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy_part(from: *const u8, to: *mut u8, len: usize, whole: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe { copy_stretches::<1>(from, to, len, whole) }
}

/// Like [`copy_part`], for a source that is in no cache. The CPU fetches only so far ahead of one
/// sequence of reads, so copying both halves in turns takes a fifth less time.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy_cold_part(from: *const u8, to: *mut u8, len: usize, whole: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe { copy_stretches::<2>(from, to, len, whole) }
}

/// Copies that many equal stretches of the bytes in turns.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
unsafe fn copy_stretches<const STRETCHES: usize>(
    from: *const u8,
    to: *mut u8,
    len: usize,
    whole: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if whole >= BULK_BYTES && len >= x86::LEAST_BYTES && is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX, and the caller vouches for the ranges.
        return unsafe { x86::stream::<STRETCHES>(from, to, len) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = whole;
    // SAFETY: the caller vouches for the ranges.
    unsafe { from.copy_to_nonoverlapping(to, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    /// Below this the fence costs more than streaming saves.
    pub const LEAST_BYTES: usize = 16 << 10;
    const LINE: usize = 64;

    /// # Safety
    ///
    /// As for [`copy_part`](super::copy_part), on a CPU with AVX.
    #[target_feature(enable = "avx")]
    pub unsafe fn stream<const STRETCHES: usize>(from: *const u8, to: *mut u8, len: usize) {
        let first = to.align_offset(LINE).min(len);
        let stretch = (len - first) / (STRETCHES * LINE) * LINE;
        let last = first + STRETCHES * stretch;
        // SAFETY: the three spans tile `0..len`, and the middle one is whole, aligned lines of
        // `to`. The fence orders the streaming stores before whatever publishes them.
        unsafe {
            from.copy_to_nonoverlapping(to, first);
            for line in (first..first + stretch).step_by(LINE) {
                for start in (0..STRETCHES).map(|number| line + number * stretch) {
                    for at in [start, start + size_of::<__m256i>()] {
                        let vector = _mm256_loadu_si256(from.add(at).cast());
                        _mm256_stream_si256(to.add(at).cast(), vector);
                    }
                }
            }
            _mm_sfence();
            from.add(last).copy_to_nonoverlapping(to.add(last), len - last);
        }
    }
}
