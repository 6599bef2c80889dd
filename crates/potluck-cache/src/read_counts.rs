//! The bytes that the kernel has read for this process, which show what compiled code reads.

use std::cell::RefCell;

use potluck_shm::{Uninherited, generation};
use rustix::fs::{Mode, OFlags};

/// Threads are woken by reading eight bytes, and no file is read in pieces this small.
const BYTES_PER_WAKEUP: i64 = 16;

/// Only the difference between two of these, taken in one thread, has a meaning. On a kernel that
/// keeps no such counts they are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadCounts {
    pub by_this_thread: i64,
    /// What the other threads have read from files, or zero if that was not asked for.
    pub by_others: i64,
}

impl ReadCounts {
    pub fn now(counts_others: bool) -> Self {
        thread_local! {
            static FILES: RefCell<Option<CountFiles>> = const { RefCell::new(None) };
        }
        let read = |files: &RefCell<Option<CountFiles>>| {
            let mut files = files.borrow_mut();
            // A fork has closed the descriptors, and their numbers may be in use again.
            std::mem::forget(files.take_if(|files| files.generation != generation()));
            if files.is_none() {
                *files = CountFiles::open();
            }
            files.as_mut()?.read(counts_others)
        };
        FILES.try_with(read).ok().flatten().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Default)]
struct Count {
    bytes: i64,
    reads: i64,
}

/// These stay open, because opening them takes longer than reading them.
struct CountFiles {
    of_thread: Uninherited,
    of_process: Uninherited,
    generation: u32,
    /// What reading these files has itself added to the counts.
    overhead: Count,
}

impl CountFiles {
    fn open() -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let open = |path| Uninherited::open(|| rustix::fs::open(path, flags, Mode::empty())).ok();
        Some(Self {
            of_thread: open("/proc/thread-self/io")?,
            of_process: open("/proc/self/io")?,
            generation: generation(),
            overhead: Count::default(),
        })
    }

    fn read(&mut self, counts_others: bool) -> Option<ReadCounts> {
        let own = count_in(&self.of_thread, &mut self.overhead)?;
        let all = if counts_others { count_in(&self.of_process, &mut self.overhead)? } else { own };
        let by_others = all.bytes - own.bytes - BYTES_PER_WAKEUP * (all.reads - own.reads);
        Some(ReadCounts { by_this_thread: own.bytes, by_others })
    }
}

fn count_in(file: &Uninherited, overhead: &mut Count) -> Option<Count> {
    let mut text = [0; 512];
    let length = rustix::io::pread(file, &mut text, 0).ok()?;
    let text = std::str::from_utf8(&text[..length]).ok()?;
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name)?.parse::<i64>().ok());
    let (bytes, reads) = (field("rchar: ")? - overhead.bytes, field("syscr: ")? - overhead.reads);
    *overhead = Count { bytes: overhead.bytes + length as i64, reads: overhead.reads + 1 };
    Some(Count { bytes, reads })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reads_of_other_files_count() {
        let program = std::fs::File::open("/proc/self/exe").unwrap();
        let before = ReadCounts::now(true);
        assert_eq!(ReadCounts::now(true).by_this_thread, before.by_this_thread);
        rustix::io::pread(&program, &mut [0; 100], 0).unwrap();
        assert_eq!(ReadCounts::now(false).by_this_thread, before.by_this_thread + 100);
    }
}
