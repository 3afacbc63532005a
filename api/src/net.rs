//! The addresses on which gpushare's servers listen.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

/// Pass these to `TcpListener::bind`, which takes the first that works. The first accepts both IP families, and the
/// second is for a node without IPv6.
pub fn all_interfaces(port: u16) -> [SocketAddr; 2] {
    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
}
