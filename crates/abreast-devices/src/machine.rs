//! This machine's name, and its address as other machines see it.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

/// Its host name.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that share a kernel and a network.
pub fn identity() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", name(), boot.trim(), network.display())
}

/// The address from which it reaches `host`, by IPv4 if it can; or else loopback. Nothing is sent.
pub fn address_towards(host: &str) -> IpAddr {
    let mut ends: Vec<_> = (host, 9).to_socket_addrs().into_iter().flatten().collect();
    ends.sort_by_key(SocketAddr::is_ipv6);
    let own = |far: SocketAddr| {
        let any: IpAddr =
            if far.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let probe = UdpSocket::bind((any, 0))?;
        probe.connect(far)?;
        probe.local_addr()
    };
    ends.into_iter().flat_map(own).next().map_or(Ipv4Addr::LOCALHOST.into(), |own| own.ip())
}

/// Where to listen for all ranks, given `everyones` address towards the lead and this rank's `own`.
///
/// The lead's machine may know its own name as loopback, which the others cannot reach.
pub fn address_among(own: IpAddr, everyones: &[IpAddr]) -> IpAddr {
    match everyones.iter().find(|other| !other.is_loopback()) {
        Some(far) if own.is_loopback() => address_towards(&far.to_string()),
        _ => own,
    }
}
