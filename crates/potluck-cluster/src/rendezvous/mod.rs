//! What hosts need to find each other. The parsers take the strings that torchrun takes.

mod machine;
mod parse;
mod timing;

pub use machine::{Machine, ThisMachine, is_host_of, is_this_host};
pub(crate) use parse::parse_host;
pub use parse::{format_endpoint, parse_bool, parse_config, parse_endpoint, parse_port};
pub use timing::{PeriodicTimer, Ticker, delay, jitter};
