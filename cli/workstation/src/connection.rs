//! Connects to the user's daemon, and starts one if none runs.

use std::{
    fs::File,
    os::{fd::OwnedFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use gpushare_node::state_dir;

use crate::{
    daemon, processes,
    protocol::{self, FromDaemon, ToDaemon},
    state::StateFolder,
};

/// Longer than a daemon takes to stop.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// A daemon that is leaving drops a new connection once. One that does so again and again is broken.
const MAX_DROPPED: u32 = 5;

pub struct Connection {
    pub stream: UnixStream,
    pub messages: Box<dyn Iterator<Item = FromDaemon> + Send>,
}

impl Connection {
    /// Sends the request. The daemon has then accepted the connection, and stays until it is closed.
    pub fn open(folder: &StateFolder, request: &ToDaemon) -> Result<Self> {
        for _ in 0..MAX_DROPPED {
            let stream = connect(folder)?;
            let mut messages = protocol::messages(stream.try_clone()?).peekable();
            if protocol::send(&stream, request).is_ok() && messages.peek().is_some() {
                return Ok(Self { stream, messages: Box::new(messages) });
            }
        }
        bail!("gpushare's daemon exits as it starts: {} may say why", folder.log().display())
    }
}

fn connect(folder: &StateFolder) -> Result<UnixStream> {
    let began = Instant::now();
    loop {
        folder.prepare()?;
        if let Ok(stream) = UnixStream::connect(folder.socket()) {
            return Ok(stream);
        }
        if let Some(lock) = folder.try_lock()? {
            return start_daemon(folder, lock).context("starting gpushare's daemon");
        }
        ensure!(
            began.elapsed() < CONNECT_TIMEOUT,
            "a daemon has locked {} and does not listen there: end your other runs, or the process gpushare-daemon",
            folder.path.display()
        );
        thread::sleep(RETRY_INTERVAL);
    }
}

/// The daemon inherits the lock and a socket that already listens, so no other run can start a second one meanwhile.
fn start_daemon(folder: &StateFolder, lock: File) -> Result<UnixStream> {
    folder.empty()?;
    let listener = state_dir::listen(&folder.socket(), 0o600)?;
    let stream = UnixStream::connect(folder.socket())?;
    let mut detach = processes::own_program(daemon::DETACH);
    detach.stdin(OwnedFd::from(listener)).stdout(lock).stderr(File::create(folder.log())?);
    ensure!(detach.status()?.success(), "{} says why it failed", folder.log().display());
    Ok(stream)
}
