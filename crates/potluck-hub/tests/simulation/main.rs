//! The real `Feed` and `OpenRequests` among model trainers, workers and memory, in virtual time.
//!
//! The models assert the promises as they go, so every run checks all of them.
//! `POTLUCK_SCHEDULES` sets how many random schedules run, and `POTLUCK_SEED` replays one.

mod host;
mod hub;
mod memory;
mod pass;
mod scenario;
mod stream;
mod stream_pass;
mod stream_worker;
mod trainer;
mod worker;
mod world;

mod audit;
mod footprint;
mod lag;
mod schedules;
mod sharing;
mod stream_schedules;
mod stream_sharing;
mod uniformity;
