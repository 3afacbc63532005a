//! Serves the node's socket, on which each sidecar gets updates about its own pod and no other.
//!
//! The plugin identifies the caller by the socket's peer credentials, and reads no request. So a caller cannot ask
//! about another pod.

mod dead_mounts;
mod rate_limit;
mod update;

use std::{
    fs, io,
    sync::Arc,
    time::{Duration, Instant},
};

use gpushare_api::{node::GpuNodeStatus, sidecar::SOCKET_NAME};
use gpushare_node::{process::ProcessTable, state_dir};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::watch,
    task::spawn_blocking,
    time::{interval, sleep, timeout},
};
use tracing::warn;

use self::rate_limit::RateLimiter;
use crate::{cgroup, state::Plugin, state_files};

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_UPDATE_INTERVAL: Duration = Duration::from_millis(50);

fn pod_of(stream: &UnixStream) -> Option<String> {
    let pid = stream.peer_cred().ok()?.pid()?.try_into().ok()?;
    Some(cgroup::process_table().open(pid).ok()?.owner()?.workload)
}

pub async fn serve(plugin: Arc<Plugin>, stored: watch::Receiver<GpuNodeStatus>) -> anyhow::Result<()> {
    let dir = plugin.config.state_dir.node_dir();
    let socket = dir.join(SOCKET_NAME);
    let listen = || {
        fs::create_dir_all(&dir)?;
        let listener = state_dir::listen_async(&socket, 0o666)?;
        spawn_blocking(dead_mounts::restart_sidecars);
        io::Result::Ok(listener)
    };
    let mut listener = listen()?;
    let (mut limiter, mut checks) = (RateLimiter::default(), interval(state_files::CHECK_INTERVAL));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = checks.tick() => {
                if !socket.exists() {
                    listener = listen().inspect_err(|error| warn!("listening for sidecars again: {error}")).unwrap_or(listener);
                }
                continue;
            }
        };
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!("accepting a sidecar: {error}");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let Some(pod_uid) = pod_of(&stream) else { continue };
        if let Some(permit) = limiter.try_acquire(&pod_uid, Instant::now()) {
            let (plugin, stored) = (plugin.clone(), stored.clone());
            tokio::spawn(async move {
                send_updates(stream, &plugin, &stored, &pod_uid).await;
                drop(permit);
            });
        }
    }
}

/// Sends the pod's update now and whenever it changes, until the caller disconnects or sends anything.
async fn send_updates(
    mut stream: UnixStream,
    plugin: &Plugin,
    stored: &watch::Receiver<GpuNodeStatus>,
    pod_uid: &str,
) -> Option<()> {
    let mut changes = plugin.state.subscribe();
    let mut sent = String::new();
    loop {
        let default_percent = plugin.config.default_compute_limit_percent;
        let update = update::build(&changes.borrow_and_update(), &stored.borrow(), default_percent, pod_uid);
        if update != sent {
            timeout(WRITE_TIMEOUT, stream.write_all(update.as_bytes())).await.ok()?.ok()?;
            sent = update;
        }
        let change = async {
            sleep(MIN_UPDATE_INTERVAL).await;
            changes.changed().await
        };
        tokio::select! {
            changed = change => changed.ok()?,
            _ = stream.read_u8() => return None,
        }
    }
}
