//! Runs one GPU's MPS daemon, again whenever it ends.

use std::{
    fs,
    io::{self, BufRead, BufReader, PipeReader},
    os::unix::process::CommandExt,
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
    holder::Holder,
    lock,
    log::{self, Line},
    protocol::Report,
};
use crate::{
    driver::{MPS_CONTROL, Search},
    layout::{Layout, remove_if_present},
};

const START_LIMIT: Duration = Duration::from_secs(30);
const SHORTEST_LIFE: Duration = Duration::from_secs(2);

pub struct Daemon {
    gpu: String,
    layout: Layout,
    holder: Arc<Holder>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The process group of the daemon and its server.
    group: Option<Pid>,
    stopped: bool,
    report: Report,
}

impl Daemon {
    pub fn start(gpu: String, layout: Layout, search: Search) -> Arc<Self> {
        let daemon = Arc::new(Self { gpu, layout, holder: Holder::start(), state: Mutex::default() });
        let supervised = daemon.clone();
        thread::spawn(move || supervised.supervise(&search));
        daemon
    }

    /// How the daemon is. From now on a dead client's descriptors are held for `hold`, unless it is among the `stopped`.
    pub fn report(&self, hold: Duration, stopped: &[u32]) -> Report {
        let mut report = lock(&self.state).report.clone();
        self.holder.update(hold, stopped, &mut report);
        report
    }

    pub fn stop(&self) {
        lock(&self.state).stopped = true;
        self.end_group();
    }

    fn supervise(self: &Arc<Self>, search: &Search) {
        while !lock(&self.state).stopped {
            let began = Instant::now();
            let failure = self.run_once(search).unwrap_or_else(|error| format!("{error:#}"));
            if lock(&self.state).report.failure.replace(failure.clone()).as_ref() != Some(&failure) {
                warn!(gpu = self.gpu, "{failure}");
            }
            thread::sleep(SHORTEST_LIFE.saturating_sub(began.elapsed()));
        }
    }

    /// Runs a daemon to its end, and says how it ended.
    fn run_once(self: &Arc<Self>, search: &Search) -> anyhow::Result<String> {
        let mut child = self.spawn(search).context("starting the MPS daemon")?;
        let pid = Pid::from_child(&child);
        lock(&self.state).group = Some(pid);
        let served = self.serve(pid);
        // The server would live on as an orphan. The daemon is not reaped yet, so the group's ID is still ours.
        self.end_group();
        let status = child.wait()?;
        served.with_context(|| format!("the MPS daemon did not come up ({status})"))?;
        self.note_incident("the MPS daemon ended");
        Ok(format!("the MPS daemon ended ({status})"))
    }

    fn spawn(self: &Arc<Self>, search: &Search) -> anyhow::Result<Child> {
        let driver = {
            // Every GPU's thread makes the same links and nodes.
            static SETTING_UP: Mutex<()> = Mutex::new(());
            let _alone = lock(&SETTING_UP);
            let driver = search.find()?;
            driver.copy_device_nodes()?;
            driver
        };
        let dir = self.layout.daemon_dir(&self.gpu);
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        fs::create_dir_all(self.layout.client_dir(&self.gpu))?;

        let (output, input) = io::pipe()?;
        let child = driver
            .command(MPS_CONTROL)
            // In the foreground, and one server for all users.
            .args(["-f", "-M"])
            .env("CUDA_VISIBLE_DEVICES", &self.gpu)
            .env(PIPE_DIRECTORY_ENV, &dir)
            .env("CUDA_MPS_LOG_DIRECTORY", &dir)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;
        let daemon = self.clone();
        thread::spawn(move || daemon.follow(output));
        Ok(child)
    }

    /// Offers the daemon to pods once it listens, and waits for its end.
    fn serve(&self, pid: Pid) -> anyhow::Result<()> {
        let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let dir = self.layout.daemon_dir(&self.gpu);
        let deadline = Instant::now() + START_LIMIT;
        while !dir.join("control").exists() {
            anyhow::ensure!(waitid(WaitId::Pid(pid), ended | WaitIdOptions::NOHANG)?.is_none(), "see the keeper's log");
            anyhow::ensure!(Instant::now() < deadline, "no control socket after {START_LIMIT:?}");
            thread::sleep(Duration::from_millis(10));
        }
        fs::hard_link(dir.join("control"), dir.join("offered"))?;
        fs::rename(dir.join("offered"), self.layout.client_dir(&self.gpu).join("control"))?;
        info!(gpu = self.gpu, "the MPS daemon is up");
        {
            let report = &mut lock(&self.state).report;
            (report.up, report.failure) = (true, None);
        }
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), ended))?;
        Ok(())
    }

    pub fn end_group(&self) {
        let mut state = lock(&self.state);
        state.report.up = false;
        let unlinked = remove_if_present(&self.layout.client_dir(&self.gpu).join("control"));
        let killed = state.group.take().map_or(Ok(()), |group| kill_process_group(group, Signal::KILL));
        if let Err(error) = unlinked.and(killed.map_err(io::Error::from)) {
            warn!(gpu = self.gpu, "clearing the MPS daemon away: {error}");
        }
    }

    fn follow(&self, output: PipeReader) {
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match log::read(&line) {
                Line::Client(pid) => {
                    self.holder.watch(pid);
                    continue;
                }
                Line::Chatter => continue,
                Line::FatalError => self.note_incident("a process caused a fatal GPU error"),
                Line::ServerEnded => self.note_incident("the MPS server ended"),
                Line::Notable => {}
            }
            info!(gpu = self.gpu, mps = ?line);
        }
    }

    fn note_incident(&self, what: &str) {
        let report = &mut lock(&self.state).report;
        report.incidents += 1;
        report.incident = Some(what.into());
    }
}
