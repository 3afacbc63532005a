//! The cluster's network, which has no way out. Node N is 10.88.N.1, and its pods are the rest of 10.88.N.0/24.
//!
//! There is no kube-proxy and no DNS: the first node itself holds the API server's service address.

use anyhow::Result;
use serde_json::json;

use crate::{
    kit::KIT_DIR,
    shell::{Run, cmd, write},
};

pub const SERVICES: &str = "10.96.0.0/16";
pub const API_SERVER: &str = "10.96.0.1";
pub const CNI_CONFIG: &str = "/var/lib/node/cni";

pub fn address(node: u8) -> String {
    format!("10.88.{node}.1")
}

fn ip(arguments: &str) -> Result<()> {
    cmd!(format!("{KIT_DIR}/bin/busybox"), "ip").args(arguments.split(' ')).read().map(drop)
}

pub fn prepare(node: u8) -> Result<()> {
    ip("link set lo up")?;
    ip("link add cni0 type bridge")?;
    // A bridge otherwise takes the address of one of its ports, and changes it as pods come and go.
    ip(&format!("link set cni0 address 02:00:00:00:00:{node:02x}"))?;
    ip(&format!("address add {}/24 dev cni0", address(node)))?;
    ip("link set cni0 up")?;
    write("/proc/sys/net/ipv4/ip_forward", "1")?;
    if node == 1 {
        ip(&format!("address add {API_SERVER}/32 dev lo"))?;
        ip("route add default dev cni0")?;
    } else {
        crate::shell::wait_for("the link to the first node", || {
            ip(&format!("address add 10.89.{node}.2/30 dev uplink"))
        })?;
        ip("link set uplink up")?;
        ip(&format!("route add default via 10.89.{node}.1"))?;
    }
    let ipam = json!({"type": "host-local", "subnet": format!("10.88.{node}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
    write(
        format!("{CNI_CONFIG}/pods.conflist"),
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}).to_string(),
    )
}

/// On the first node: adds a veth pair to the node whose first process is `pid`.
pub fn connect(node: u8, pid: &str) -> Result<()> {
    // BusyBox cannot name the far end.
    cmd!("ip", "link", "add", format!("node{node}"), "type", "veth", "peer", "name", "uplink", "netns", pid).read()?;
    ip(&format!("address add 10.89.{node}.1/30 dev node{node}"))?;
    ip(&format!("link set node{node} up"))?;
    ip(&format!("route add 10.88.{node}.0/24 via 10.89.{node}.2"))
}
