//! Runs one MPS daemon, restarts it whenever it exits, and links its socket into the folder that clients mount.

use std::{
    fs,
    io::{self, BufRead, BufReader, PipeReader},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use gpushare_api::names::PIPE_DIRECTORY_ENV;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tracing::{info, warn};

use super::{
    descriptors::DescriptorHolder,
    gpu::Users,
    mps_log::{self, LogLine},
    protocol::{DAEMON_EXITED, DaemonStatus, FATAL_GPU_ERROR, SERVER_EXITED},
    sync::lock,
};
use crate::{
    driver::{DriverSearch, MPS_CONTROL},
    process::PidFd,
    state_dir::{CONTROL_SOCKET, DaemonId, SHARED_DAEMON, StateDir, remove_if_present},
};

const START_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RESTART_INTERVAL: Duration = Duration::from_secs(2);
/// A server that exits this soon after a fatal GPU error does so because of it. The plugin asks more often.
const TEARDOWN_TIME: Duration = Duration::from_secs(2);

pub struct Daemon {
    gpu: String,
    id: DaemonId,
    state_dir: StateDir,
    users: Users,
    holder: Option<Arc<DescriptorHolder>>,
    state: Mutex<DaemonState>,
}

#[derive(Default)]
struct DaemonState {
    /// The process group of the daemon and its server.
    group: Option<Pid>,
    stopped: bool,
    status: DaemonStatus,
    /// When the latest incident was, if it was a fatal GPU error.
    fatal_error: Option<Instant>,
    /// The processes that the running daemon has logged as clients.
    connected: Vec<PidFd>,
}

impl Daemon {
    pub fn start(
        gpu: String,
        id: DaemonId,
        state_dir: StateDir,
        search: DriverSearch,
        users: Users,
        holder: Option<Arc<DescriptorHolder>>,
    ) -> Arc<Self> {
        let daemon = Arc::new(Self { gpu, id, state_dir, users, holder, state: Mutex::default() });
        let supervised = daemon.clone();
        thread::spawn(move || supervised.supervise(&search));
        daemon
    }

    pub fn status(&self) -> DaemonStatus {
        let mut state = lock(&self.state);
        state.connected.retain(|process| !process.has_exited());
        DaemonStatus { connected: state.connected.iter().map(PidFd::pid).collect(), ..state.status.clone() }
    }

    /// No one can reach a daemon whose sockets have been deleted, so it is replaced.
    pub fn restart_if_unreachable(&self) {
        let is_unreachable = {
            let state = lock(&self.state);
            state.status.up && !(self.dir().join(CONTROL_SOCKET).exists() && self.client_socket().exists())
        };
        if is_unreachable {
            warn!(gpu = self.gpu, "the MPS daemon's sockets were deleted");
            self.kill_group();
        }
    }

    fn dir(&self) -> PathBuf {
        self.state_dir.daemon_dir(&self.gpu, self.id)
    }

    fn client_socket(&self) -> PathBuf {
        self.state_dir.client_socket(&self.gpu, self.id)
    }

    pub fn stop(&self) {
        lock(&self.state).stopped = true;
        self.kill_group();
    }

    fn supervise(self: &Arc<Self>, search: &DriverSearch) {
        while !lock(&self.state).stopped {
            let began = Instant::now();
            let failure = self.run_once(search).unwrap_or_else(|error| format!("{error:#}"));
            if lock(&self.state).stopped {
                break;
            }
            if lock(&self.state).status.failure.replace(failure.clone()).as_ref() != Some(&failure) {
                warn!(gpu = self.gpu, "{failure}");
            }
            thread::sleep(MIN_RESTART_INTERVAL.saturating_sub(began.elapsed()));
        }
        // An extra daemon's number is not used again, so its folder would stay for ever.
        if self.id != SHARED_DAEMON {
            let _ = fs::remove_dir_all(self.dir());
        }
    }

    /// Runs a daemon until it exits, and says how it exited.
    fn run_once(self: &Arc<Self>, search: &DriverSearch) -> anyhow::Result<String> {
        let mut child = self.spawn(search).context("starting the MPS daemon")?;
        let pid = Pid::from_child(&child);
        lock(&self.state).group = Some(pid);
        let served = if lock(&self.state).stopped { Ok(()) } else { self.serve(pid) };
        // The server would live on as an orphan. The daemon is not reaped yet, so the group's ID is still ours.
        self.kill_group();
        let status = child.wait()?;
        served.with_context(|| format!("the MPS daemon did not come up ({status})"))?;
        self.record_incident(DAEMON_EXITED);
        Ok(format!("{DAEMON_EXITED} ({status})"))
    }

    fn spawn(self: &Arc<Self>, search: &DriverSearch) -> anyhow::Result<Child> {
        let driver = {
            // Every GPU's thread makes the same links and nodes.
            static SETTING_UP: Mutex<()> = Mutex::new(());
            let _guard = lock(&SETTING_UP);
            let driver = search.find()?;
            if self.users == Users::All {
                super::version::check(&driver)?;
            }
            driver.copy_device_nodes()?;
            driver
        };
        let dir = self.dir();
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        fs::create_dir_all(self.state_dir.client_dir(&self.gpu))?;

        let (output, input) = io::pipe()?;
        let child = driver
            .command(MPS_CONTROL)
            // In the foreground, and one server for all users.
            .arg("-f")
            .args((self.users == Users::All).then_some("-M"))
            .env("CUDA_VISIBLE_DEVICES", &self.gpu)
            .env(PIPE_DIRECTORY_ENV, &dir)
            .env("CUDA_MPS_LOG_DIRECTORY", &dir)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;
        let daemon = self.clone();
        thread::spawn(move || daemon.read_log(output));
        Ok(child)
    }

    /// Links the socket for clients once the daemon listens, and waits for the daemon to exit.
    fn serve(&self, pid: Pid) -> anyhow::Result<()> {
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let dir = self.dir();
        let deadline = Instant::now() + START_TIMEOUT;
        while !dir.join(CONTROL_SOCKET).exists() {
            anyhow::ensure!(
                waitid(WaitId::Pid(pid), exited | WaitIdOptions::NOHANG)?.is_none(),
                "see the keeper's log"
            );
            anyhow::ensure!(Instant::now() < deadline, "no control socket after {START_TIMEOUT:?}");
            thread::sleep(Duration::from_millis(10));
        }
        fs::hard_link(dir.join(CONTROL_SOCKET), dir.join("offered"))?;
        fs::rename(dir.join("offered"), self.client_socket())?;
        info!(gpu = self.gpu, daemon = self.id, "the MPS daemon is up");
        {
            let status = &mut lock(&self.state).status;
            (status.up, status.failure) = (true, None);
        }
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), exited))?;
        Ok(())
    }

    pub fn kill_group(&self) {
        let mut state = lock(&self.state);
        state.status.up = false;
        state.connected.clear();
        let unlinked = remove_if_present(&self.client_socket());
        let killed = state.group.take().map_or(Ok(()), |group| kill_process_group(group, Signal::KILL));
        if let Err(error) = unlinked.and(killed.map_err(io::Error::from)) {
            warn!(gpu = self.gpu, "stopping the MPS daemon: {error}");
        }
    }

    fn read_log(&self, output: PipeReader) {
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match mps_log::parse(&line) {
                LogLine::Client(pid) => {
                    self.holder.iter().for_each(|holder| holder.watch(pid));
                    self.record_client(pid);
                    continue;
                }
                LogLine::Noise => continue,
                LogLine::FatalError => self.record_incident(FATAL_GPU_ERROR),
                LogLine::ServerExited => self.record_incident(SERVER_EXITED),
                LogLine::Notable => {}
            }
            info!(gpu = self.gpu, daemon = self.id, mps = ?line);
        }
    }

    fn record_client(&self, pid: u32) {
        let connected = &mut lock(&self.state).connected;
        connected.retain(|process| process.pid() != pid && !process.has_exited());
        connected.extend(PidFd::open(pid));
    }

    fn record_incident(&self, what: &str) {
        lock(&self.state).record_incident(what, Instant::now());
    }
}

impl DaemonState {
    fn record_incident(&mut self, what: &str, now: Instant) {
        let fatal_error = std::mem::replace(&mut self.fatal_error, (what == FATAL_GPU_ERROR).then_some(now));
        if what != SERVER_EXITED || fatal_error.is_none_or(|at| now - at >= TEARDOWN_TIME) {
            self.status.incidents += 1;
            self.status.incident = Some(what.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_exits_over_a_fatal_error_does_not_hide_that_error() {
        for (seconds, incidents, latest) in [(1, 1, FATAL_GPU_ERROR), (2, 2, SERVER_EXITED)] {
            let (mut state, start) = (DaemonState::default(), Instant::now());
            state.record_incident(FATAL_GPU_ERROR, start);
            state.record_incident(SERVER_EXITED, start + Duration::from_secs(seconds));
            assert_eq!((state.status.incidents, state.status.incident.as_deref()), (incidents, Some(latest)));
        }
    }
}
