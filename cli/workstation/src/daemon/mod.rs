//! The daemon of one user's runs. The first run starts it, and it leaves with the last.
//!
//! `session` serves one connection. `booking` chooses a run's GPU from the `runs`, `gpus` starts that GPU's MPS and its
//! monitor, and `environment` gives the run its variables and the `injected` files. The monitor reads the runs through
//! `frontend`, and has their descriptors held through `keeper`. `report` describes it all for the views.

mod booking;
mod environment;
mod frontend;
mod gpus;
mod injected;
mod keeper;
mod report;
mod runs;
mod session;

use std::{
    io::stdin,
    os::{fd::AsFd, unix::net},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use gpushare_node::keeper::descriptors;
use rustix::process::{geteuid, setsid};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
};
use tracing::warn;

use self::{gpus::Gpus, runs::Runs};
use crate::{processes, state::StateFolder};

pub const DETACH: &str = "start-daemon";
pub const SERVE: &str = "daemon";

pub struct Daemon {
    folder: StateFolder,
    /// Or why there are none.
    gpus: Result<Gpus, String>,
    /// A change wakes the runs that wait for room.
    runs: watch::Sender<Runs>,
}

/// Starts the daemon and exits, so that the daemon is no run's descendant and has no run's descriptors.
pub fn detach() -> Result<ExitCode> {
    drop(processes::inherited_descriptors());
    setsid()?;
    processes::own_program(SERVE).spawn()?;
    Ok(ExitCode::SUCCESS)
}

/// Its standard input is the socket that it listens on, and its standard output has the state folder's lock.
pub fn serve() -> Result<ExitCode> {
    processes::set_name(c"gpushare-daemon");
    tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr).init();
    // MPS inherits it, and has descriptors for each client.
    descriptors::raise_limit()?;
    let listener = net::UnixListener::from(stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let folder = StateFolder::of_user()?;
    std::env::set_current_dir("/")?;
    let gpus = injected::install(&folder.path).and_then(|()| Gpus::find(&folder.path));
    let daemon =
        Arc::new(Daemon { gpus: gpus.map_err(|error| format!("{error:#}")), folder, runs: Default::default() });

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(accept(&daemon, listener));
    // A call into a hung driver must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_millis(200));
    daemon.gpus.iter().for_each(Gpus::stop_mps);
    daemon.folder.remove()?;
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Returns when the last connection has closed.
async fn accept(daemon: &Arc<Daemon>, listener: net::UnixListener) -> Result<()> {
    let (listener, mut sessions) = (UnixListener::from_std(listener)?, JoinSet::new());
    // `pkill gpushare` means the runs. The daemon leaves when they have.
    let _ignored = signal(SignalKind::terminate())?;
    loop {
        tokio::select! {
            biased;
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) => {
                    sessions.spawn(session::serve(daemon.clone(), stream));
                }
                Ok(_) => warn!("refused a connection from another user"),
                Err(error) => {
                    warn!("accepting a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
            Some(_) = sessions.join_next() => if sessions.is_empty() {
                return Ok(());
            },
        }
    }
}
