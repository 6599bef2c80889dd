//! The potluck command.
