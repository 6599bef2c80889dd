//! Schedulers start a job's hosts before DNS knows them all.

use std::time::{Duration, Instant};

use potluck_cluster::rendezvous::delay;
use potluck_core::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub fn wait_for(
    names: &[String],
    timeout: Duration,
    resolves: impl Fn(&str) -> bool,
) -> Result<()> {
    let (start, seconds) = (Instant::now(), timeout.as_secs());
    for name in names {
        let mut pause = FIRST_PAUSE;
        while !resolves(name) {
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Err(Error::unavailable(format!(
                    "the name {name} did not resolve within {seconds} s (--dns-timeout)"
                )));
            }
            if pause == FIRST_PAUSE {
                crate::output::say(&format!(
                    "waiting up to {seconds} s for the name {name} to resolve"
                ));
            }
            delay((pause / 2).min(left), pause.min(left));
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use potluck_core::ErrorKind;

    use super::*;

    #[test]
    fn each_name_is_tried_until_it_resolves() {
        let asked = RefCell::new(String::new());
        let resolves = |name: &str| {
            asked.borrow_mut().push_str(name);
            asked.borrow().len() >= 3
        };
        wait_for(&["a".into(), "b".into()], Duration::MAX, resolves).unwrap();
        assert_eq!(*asked.borrow(), "aaab");
    }

    #[test]
    fn a_name_that_never_resolves_is_reported() {
        let names = ["a".into(), "b".into()];
        let error = wait_for(&names, Duration::from_millis(20), |name| name == "a").unwrap_err();
        assert_eq!(error.kind, ErrorKind::Unavailable);
        assert!(error.message.contains("the name b did not resolve"), "{error}");
    }
}
