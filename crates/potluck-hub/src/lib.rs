//! The hub of a feed, its protocol and its clients.
