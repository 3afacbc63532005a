//! Opens a server's listening port, and waits for SIGTERM or SIGINT.

use anyhow::Context;
use gpushare_api::net::all_interfaces;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

/// Listens on all of the pod's addresses, of both families where the node has IPv6.
pub async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    TcpListener::bind(&all_interfaces(port)[..]).await.with_context(|| format!("listen on port {port}"))
}

/// Ends at the first SIGTERM or SIGINT.
pub async fn stop_requested() -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("handle SIGINT")?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
