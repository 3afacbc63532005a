//! The keeper: a process that runs the MPS daemons of each GPU that it is asked about.
//!
//! Monitors send requests through [`client`], in the [`protocol`]. `gpu` keeps a GPU's set of daemons, `daemon`
//! starts and restarts each, `mps_log` finds new clients and faults in its output, and `descriptors` protects the other
//! clients when one is killed.
//!
//! If the keeper exits, every MPS client on the node breaks. So it does as little as it can: it has no Kubernetes
//! client, does not load NVML, and has no settings for which a chart upgrade would have to restart it.

pub mod client;
mod daemon;
pub mod descriptors;
pub mod gpu;
mod mps_log;
pub mod protocol;
mod sync;
mod version;

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tracing::{info, warn};

use self::{
    gpu::{GpuDaemons, Users},
    protocol::DaemonRequest,
};
use crate::{
    driver::DriverSearch,
    state_dir::{self, StateDir},
};

const MAX_REQUEST_BYTES: u64 = 64 * 1024;
/// How often the keeper looks whether its files are still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

type Gpus = BTreeMap<String, GpuDaemons>;

pub fn run(state_dir: StateDir, search: DriverSearch) -> anyhow::Result<()> {
    let claim = |state_dir: &StateDir| -> anyhow::Result<_> {
        let lock = state_dir.lock("keeper").context("taking the node's keeper lock")?;
        Ok((lock, state_dir::listen(&state_dir.keeper_socket(), 0o600).context("listening for the plugin")?))
    };
    let (mut node_lock, mut listener) = claim(&state_dir)?;
    descriptors::raise_limit().context("raising the descriptor limit")?;
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    info!("waiting for the plugin to name the GPUs");

    let mut gpus = Gpus::default();
    let interval = Timespec::try_from(CHECK_INTERVAL)?;
    while signals.pending().next().is_none() {
        if poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&interval)).is_ok_and(|ready| ready > 0) {
            let handled = listener.accept().map_err(anyhow::Error::from);
            if let Err(error) = handled.and_then(|(stream, _)| handle_request(&stream, &mut gpus, &state_dir, &search))
            {
                warn!("answering the plugin: {error:#}");
            }
        }
        if !state_dir.keeper_socket().exists() {
            warn!("the keeper's socket was deleted");
            drop(node_lock);
            (node_lock, listener) = claim(&state_dir)?;
        }
        gpus.values().for_each(GpuDaemons::restart_unreachable);
    }
    info!("stopping every MPS daemon");
    gpus.values().for_each(GpuDaemons::stop);
    Ok(())
}

fn handle_request(
    stream: &UnixStream,
    gpus: &mut Gpus,
    state_dir: &StateDir,
    search: &DriverSearch,
) -> anyhow::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
    let request: DaemonRequest = serde_json::from_str(&line)?;
    let is_uuid = !request.gpu.is_empty() && request.gpu.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    anyhow::ensure!(is_uuid, "{:?} is not a GPU's UUID", request.gpu);

    let start = || GpuDaemons::start(request.gpu.clone(), state_dir.clone(), search.clone(), Users::All);
    let status = gpus.entry(request.gpu.clone()).or_insert_with(start).handle(&request);
    Ok(std::io::Write::write_all(&mut &*stream, &serde_json::to_vec(&status)?)?)
}
