//! The tables of the parsers are tested through Python, beside torch's own parsers.

use std::net::IpAddr;
use std::sync::mpsc::{TryRecvError, channel};
use std::time::{Duration, Instant};

use potluck_cluster::rendezvous::*;
use proptest::prelude::*;

const MILLISECOND: Duration = Duration::from_millis(1);

struct Node {
    has_dns: bool,
}

impl Machine for Node {
    fn hostname(&self) -> Option<String> {
        Some("Node".into())
    }

    fn qualified_name(&self) -> Option<String> {
        self.has_dns.then(|| "node.example".into())
    }

    fn addresses(&self) -> Vec<IpAddr> {
        ["10.0.0.1", "192.168.0.1", "2001:db8::1"].map(|text| text.parse().unwrap()).into()
    }

    fn lookup(&self, name: &str) -> Vec<IpAddr> {
        match name {
            "alias" if self.has_dns => vec![[10, 0, 0, 2].into(), [192, 168, 0, 1].into()],
            "other" if self.has_dns => vec![[10, 0, 0, 2].into()],
            _ => Vec::new(),
        }
    }
}

#[test]
fn a_machine_knows_its_hostname_and_addresses_without_dns() {
    let hosts = "localhost LocalHost. 127.0.0.1 127.9.9.9 127.1 0x7f000001 ::1 [::1] \
                 0:0:0:0:0:0:0:1 ::ffff:127.0.0.1 node NODE 10.0.0.1 192.168.0.1 2001:DB8:0::1";
    for host in hosts.split(' ') {
        assert!(is_host_of(&Node { has_dns: false }, host), "{host}");
    }
}

#[test]
fn other_names_are_looked_up() {
    for host in ["Node.Example", "node.example.", "ALIAS"] {
        assert!(is_host_of(&Node { has_dns: true }, host), "{host}");
    }
    for host in ["0.0.0.0", "::", "::2", "10.0.0.2", "other", "unknown", "", "a\0b"] {
        assert!(!is_host_of(&Node { has_dns: true }, host), "{host}");
    }
}

#[test]
fn booleans() {
    for (words, meaning) in [("1 true T Yes y", true), ("0 FALSE f no N", false)] {
        words.split(' ').for_each(|word| assert_eq!(parse_bool(word), Ok(meaning)));
    }
    assert!(parse_bool("on").unwrap_err().message.contains("\"on\""));
}

#[test]
fn a_delay_lasts_at_least_its_lower_bound() {
    let start = Instant::now();
    delay(2 * MILLISECOND, 3 * MILLISECOND);
    assert!(start.elapsed() >= 2 * MILLISECOND);
    assert_eq!(jitter(Duration::MAX, Duration::MAX), Duration::MAX);
}

#[test]
fn a_timer_waits_before_each_call_and_ends_when_dropped() {
    let (sender, calls) = channel();
    let mut last = Instant::now();
    let timer = PeriodicTimer::start("beat", 5 * MILLISECOND, move || {
        sender.send((Instant::now(), std::thread::current())).unwrap();
    });
    for (time, thread) in calls.iter().take(3) {
        assert!(time - last >= 5 * MILLISECOND);
        assert_eq!(thread.name(), Some("beat"));
        last = time;
    }
    drop(timer);
    calls.try_iter().for_each(drop);
    assert_eq!(calls.try_recv().unwrap_err(), TryRecvError::Disconnected);
}

#[test]
fn cancelling_cuts_the_wait_short_and_may_be_repeated() {
    let (sender, calls) = channel();
    let call = move || sender.send(()).unwrap();
    let mut timer = PeriodicTimer::start("beat", Duration::MAX, call).unwrap();
    timer.cancel();
    assert_eq!(calls.try_recv(), Err(TryRecvError::Disconnected));
    timer.cancel();
}

#[test]
fn a_timer_is_dropped_by_its_own_function() {
    let ((give, take), (sender, calls)) = (channel::<PeriodicTimer>(), channel());
    let timer = PeriodicTimer::start("beat", MILLISECOND, move || {
        drop(take.recv());
        sender.send(()).unwrap();
    });
    give.send(timer.unwrap()).unwrap();
    assert_eq!(calls.iter().count(), 1);
}

proptest! {
    #[test]
    fn an_endpoint_that_parses_is_written_back(text in r"[\[\]:.a1é ]{0,10}") {
        if let Ok((host, port)) = parse_endpoint(&text, 7) {
            prop_assert_eq!(parse_endpoint(&format_endpoint(&host, port), 8), Ok((host, port)));
        }
    }
}
