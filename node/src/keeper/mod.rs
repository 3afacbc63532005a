//! The keeper: a process that runs one MPS daemon for each GPU that it is asked about.
//!
//! Monitors send requests through [`client`], in the [`protocol`]. For each GPU, `daemon` starts and restarts the MPS
//! daemon, `mps_log` finds new clients and faults in its output, and `descriptors` protects the other clients when one
//! is killed.
//!
//! If the keeper exits, every MPS client on the node breaks. So it does as little as it can: it has no Kubernetes
//! client, does not load NVML, and has no settings for which a chart upgrade would have to restart it.

pub mod client;
mod daemon;
mod descriptors;
mod mps_log;
pub mod protocol;
mod sync;
mod version;

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tracing::{info, warn};

use self::{daemon::Daemon, protocol::DaemonRequest, sync::lock};
use crate::{
    driver::DriverSearch,
    state_dir::{self, StateDir},
};

const MAX_REQUEST_BYTES: u64 = 4096;

type Daemons = Mutex<BTreeMap<String, Arc<Daemon>>>;

pub fn run(state_dir: StateDir, search: DriverSearch) -> anyhow::Result<()> {
    let _lock = state_dir.lock("keeper").context("taking the node's keeper lock")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).context("raising the descriptor limit")?;
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let listener = state_dir::listen(&state_dir.keeper_socket(), 0o600).context("listening for the plugin")?;
    info!("waiting for the plugin to name the GPUs");

    let daemons = Arc::new(Daemons::default());
    thread::spawn({
        let daemons = daemons.clone();
        move || {
            for stream in listener.incoming().flatten() {
                if let Err(error) = handle_request(&stream, &daemons, &state_dir, &search) {
                    warn!("answering the plugin: {error:#}");
                }
            }
        }
    });

    signals.forever().next();
    info!("stopping every MPS daemon");
    lock(&daemons).values().for_each(|daemon| daemon.stop());
    Ok(())
}

fn handle_request(
    stream: &UnixStream,
    daemons: &Daemons,
    state_dir: &StateDir,
    search: &DriverSearch,
) -> anyhow::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
    let request: DaemonRequest = serde_json::from_str(&line)?;
    let is_uuid = !request.gpu.is_empty() && request.gpu.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    anyhow::ensure!(is_uuid, "{:?} is not a GPU's UUID", request.gpu);

    let daemon = lock(daemons)
        .entry(request.gpu.clone())
        .or_insert_with(|| Daemon::start(request.gpu, state_dir.clone(), search.clone()))
        .clone();
    if request.restart {
        daemon.kill_group();
    }
    let status = daemon.status(Duration::from_secs(request.hold_seconds), &request.stopped);
    Ok(std::io::Write::write_all(&mut &*stream, &serde_json::to_vec(&status)?)?)
}
