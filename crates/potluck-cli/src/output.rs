//! The command's standard output and standard error.

use std::io::Write;

/// A reader that has gone, such as `head`, is no failure.
pub fn print(text: String) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "potluck: {text}");
}
