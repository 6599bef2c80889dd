use std::net::IpAddr;

use dns_lookup::{AddrInfo, AddrInfoHints};

use super::parse::without_brackets;

/// What [`is_host_of`] asks about a machine. Whatever cannot be found out is empty.
pub trait Machine {
    /// The name that the machine calls itself.
    fn hostname(&self) -> Option<String>;
    /// Its fully qualified name.
    fn qualified_name(&self) -> Option<String>;
    /// The addresses of all its interfaces.
    fn addresses(&self) -> Vec<IpAddr>;
    /// The addresses that a name resolves to there.
    fn lookup(&self, name: &str) -> Vec<IpAddr>;
}

/// The machine that this process runs on. Its lookups block, and may ask DNS.
pub struct ThisMachine;

impl Machine for ThisMachine {
    fn hostname(&self) -> Option<String> {
        dns_lookup::get_hostname().ok()
    }

    fn qualified_name(&self) -> Option<String> {
        address_info(&self.hostname()?, libc::AI_CANONNAME).find_map(|info| info.canonname)
    }

    fn addresses(&self) -> Vec<IpAddr> {
        if_addrs::get_if_addrs().unwrap_or_default().iter().map(if_addrs::Interface::ip).collect()
    }

    fn lookup(&self, name: &str) -> Vec<IpAddr> {
        address_info(name, 0).map(|info| info.sockaddr.ip()).collect()
    }
}

fn address_info(name: &str, flags: i32) -> impl Iterator<Item = AddrInfo> + use<> {
    let hints = AddrInfoHints { flags, socktype: libc::SOCK_STREAM, ..Default::default() };
    dns_lookup::getaddrinfo(Some(name), None, Some(hints)).into_iter().flatten().flatten()
}

/// Whether `host` means this machine, which then serves an endpoint there. It may wait for DNS.
pub fn is_this_host(host: &str) -> bool {
    is_host_of(&ThisMachine, host)
}

/// Whether `host` is a name or an address of `machine`, or resolves to one of its addresses.
pub fn is_host_of(machine: &impl Machine, host: &str) -> bool {
    let host = without_brackets(host.trim()).to_ascii_lowercase();
    if host.is_empty() {
        return false;
    }
    let is_own = |address: IpAddr| {
        let address = address.to_canonical();
        address.is_loopback() || machine.addresses().contains(&address)
    };
    // The C library knows spellings such as 127.1, and with this flag it does not ask DNS.
    if let Some(info) = address_info(&host, libc::AI_NUMERICHOST).next() {
        return is_own(info.sockaddr.ip());
    }
    let is_named = |name: Option<String>| {
        name.is_some_and(|name| name.eq_ignore_ascii_case(host.trim_end_matches('.')))
    };
    is_named(Some("localhost".into()))
        || is_named(machine.hostname())
        || machine.lookup(&host).into_iter().any(is_own)
        || is_named(machine.qualified_name())
}
