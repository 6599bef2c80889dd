//! The newest elements of one sequence, bounded in bytes.
//!
//! Elements are numbered from 0 and never renumbered. Readers own their
//! [`Cursor`]s, and eviction ignores them: whoever lags goes on from the oldest
//! element held.

use std::collections::VecDeque;

/// The number of the next element that a reader has not seen.
pub type Cursor = u64;

/// The elements held, with their sizes. It has no lock: see
/// [`SharedWindow`](crate::shared_window::SharedWindow).
#[derive(Debug)]
pub struct Window<T> {
    held: VecDeque<(T, u64)>,
    first: Cursor,
    bytes: u64,
    max_bytes: u64,
}

impl<T> Window<T> {
    /// An empty window.
    pub fn new(max_bytes: u64) -> Self {
        Self { held: VecDeque::new(), first: 0, bytes: 0, max_bytes }
    }

    /// The size of the elements held.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The size above which the oldest are evicted.
    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// Changes that size, and returns what that evicted.
    pub fn set_max_bytes(&mut self, max_bytes: u64) -> Vec<T> {
        self.max_bytes = max_bytes;
        self.shrink(Cursor::MAX, max_bytes)
    }

    /// The elements held, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.held.iter().map(|(element, _)| element)
    }

    /// The number of the oldest element held, or [`end`](Self::end) if there is none.
    pub fn start(&self) -> Cursor {
        self.first
    }

    /// The number that the next element will get.
    pub fn end(&self) -> Cursor {
        self.first + self.held.len() as u64
    }

    /// Returns the oldest element held at or after `cursor`, and moves `cursor` past it.
    pub fn read(&self, cursor: &mut Cursor) -> Option<&T> {
        let number = (*cursor).max(self.first);
        let (element, _) = self.held.get(usize::try_from(number - self.first).ok()?)?;
        *cursor = number + 1;
        Some(element)
    }

    /// Appends an element and returns what that evicted, oldest first.
    ///
    /// The newest element stays even if it alone is larger than the window.
    pub fn push(&mut self, element: T, bytes: u64) -> Vec<T> {
        let number = self.end();
        self.held.push_back((element, 0));
        self.resize(number, bytes)
    }

    /// Corrects the size of an element that was pushed before it was ready, and
    /// returns what that evicted. An element that is no longer held is ignored.
    pub fn resize(&mut self, number: Cursor, bytes: u64) -> Vec<T> {
        let place = number.checked_sub(self.first).and_then(|n| usize::try_from(n).ok());
        let Some((_, size)) = place.and_then(|n| self.held.get_mut(n)) else {
            return Vec::new();
        };
        let mut total = u128::from(self.bytes - *size) + u128::from(bytes);
        *size = bytes;
        let mut evicted = Vec::new();
        while total > u128::from(self.max_bytes)
            && self.held.len() > 1
            && let Some((element, size)) = self.held.pop_front()
        {
            total -= u128::from(size);
            self.first += 1;
            evicted.push(element);
        }
        self.bytes = total as u64;
        evicted
    }

    /// Evicts every element, and returns them.
    pub fn clear(&mut self) -> Vec<T> {
        (self.first, self.bytes) = (self.end(), 0);
        self.held.drain(..).map(|(element, _)| element).collect()
    }

    /// Evicts elements before `cursor` until at most `bytes` are held, and returns them.
    pub fn shrink(&mut self, cursor: Cursor, bytes: u64) -> Vec<T> {
        let mut evicted = Vec::new();
        while self.bytes > bytes
            && self.first < cursor
            && self.held.len() > 1
            && let Some((element, size)) = self.held.pop_front()
        {
            (self.bytes, self.first) = (self.bytes - size, self.first + 1);
            evicted.push(element);
        }
        evicted
    }
}
