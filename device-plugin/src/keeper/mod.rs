//! The keeper: one supervised MPS daemon for each GPU that the plugin asks about.
//!
//! Its end would end every client on the node, so it does as little as it can: no Kubernetes client, no NVML, and
//! no settings that a chart upgrade would have to restart it for.

mod daemon;
mod holder;
mod log;
pub mod protocol;

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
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

use self::{
    daemon::Daemon,
    protocol::{Report, Request},
};
use crate::{
    driver::Search,
    layout::{self, Layout},
};

const LONGEST_REQUEST: u64 = 4096;

type Daemons = Mutex<BTreeMap<String, Arc<Daemon>>>;

/// A panic in one GPU's thread must not take the other GPUs' clients with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run(layout: Layout, search: Search) -> anyhow::Result<()> {
    let _turn = layout.take_turn("keeper").context("taking the node's keeper lock")?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).context("raising the descriptor limit")?;
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let listener = layout::listen(&layout.keeper_socket(), 0o600).context("listening for the plugin")?;
    info!("waiting for the plugin to name the GPUs");

    let daemons = Arc::new(Daemons::default());
    thread::spawn({
        let daemons = daemons.clone();
        move || {
            for stream in listener.incoming().flatten() {
                if let Err(error) = answer(&stream, &daemons, &layout, &search) {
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

fn answer(stream: &UnixStream, daemons: &Daemons, layout: &Layout, search: &Search) -> anyhow::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut line = String::new();
    BufReader::new(stream.take(LONGEST_REQUEST)).read_line(&mut line)?;
    let request: Request = serde_json::from_str(&line)?;
    let is_uuid = !request.gpu.is_empty() && request.gpu.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    anyhow::ensure!(is_uuid, "{:?} is not a GPU's UUID", request.gpu);

    let daemon = lock(daemons)
        .entry(request.gpu.clone())
        .or_insert_with(|| Daemon::start(request.gpu, layout.clone(), search.clone()))
        .clone();
    if request.restart {
        daemon.end_group();
    }
    let report: Report = daemon.report(Duration::from_secs(request.hold_seconds), &request.stopped);
    Ok(std::io::Write::write_all(&mut &*stream, &serde_json::to_vec(&report)?)?)
}
