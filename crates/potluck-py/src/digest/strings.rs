//! Notices strings that may name something outside the process's memory.

use std::collections::HashSet;

/// Longer strings are unlikely to name an environment variable.
const MAX_SHORT_LENGTH: usize = 256;

pub struct Strings {
    /// The names in the working directory.
    local_names: HashSet<String>,
    /// For each first byte, a bit for each length of a local name, modulo 64. This spares most
    /// strings the lookup in `local_names`, which would take longer than hashing them.
    local_lengths: Box<[u64; 256]>,
    pub saw_local_path: bool,
    pub short: HashSet<String>,
}

impl Strings {
    pub fn new(local_names: HashSet<String>) -> Self {
        let mut local_lengths = Box::new([0; 256]);
        for name in &local_names {
            if let Some(first) = name.bytes().next() {
                local_lengths[usize::from(first)] |= 1 << (name.len() % 64);
            }
        }
        Self { local_names, local_lengths, saw_local_path: false, short: HashSet::new() }
    }

    pub fn note_path(&mut self, text: &[u8]) {
        let lengths = text.first().map_or(0, |&first| self.local_lengths[usize::from(first)]);
        if lengths != 0 && !self.saw_local_path {
            let length = text.iter().position(|&byte| byte == b'/').unwrap_or(text.len());
            self.saw_local_path = lengths >> (length % 64) & 1 == 1
                && str::from_utf8(&text[..length]).is_ok_and(|it| self.local_names.contains(it));
        }
    }

    pub fn keep_if_short(&mut self, text: &str) {
        if text.len() <= MAX_SHORT_LENGTH && !self.short.contains(text) {
            self.short.insert(text.to_owned());
        }
    }
}
