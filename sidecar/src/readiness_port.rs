//! Shows readiness as a port that is open or closed.
//!
//! Linux itself answers the kubelet's probe. That costs the node next to nothing, and a pod that is short of CPU does
//! not turn unready, as it would if a program had to start for each probe.

use std::{
    io,
    net::TcpListener,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use gpushare_api::net::all_interfaces;

/// How often the probes' connections are accepted and closed, so that the backlog does not fill.
const ACCEPT_INTERVAL: Duration = Duration::from_secs(2);

fn open(port: u16) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(&all_interfaces(port)[..])?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Keeps the port open, except from a `false` until the next `true`. Nothing is read from it or written to it.
pub fn serve(port: u16, readiness: &Receiver<bool>) {
    let (mut ready, mut listener) = (true, None);
    loop {
        let reopen = || open(port).inspect_err(|error| eprintln!("opening the readiness port {port}: {error}")).ok();
        listener = if ready { listener.or_else(reopen) } else { None };
        while listener.as_ref().is_some_and(|listener| listener.accept().is_ok()) {}
        match readiness.recv_timeout(ACCEPT_INTERVAL) {
            Ok(changed) => ready = changed,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
