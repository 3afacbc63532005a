//! One fake for all of a monitor's backends and for its front end. A test edits the [`Machine`] to make a part fail.
//!
//! It follows the real driver where the monitor depends on it: a server stays in `FAULT` until its last client has
//! exited, and killing a client whose work was neither stopped nor protected by the keeper faults the server.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use async_trait::async_trait;

use crate::{
    allocation::{Allocation, Owner},
    fixtures::{allocation, gpu_info, owner},
    gpu::GpuInfo,
    health_check::HealthCheck,
    keeper::{
        client::KeeperClient,
        protocol::{DaemonRequest, DaemonStatus},
    },
    monitor::{Frontend, GpuEvent, GpuStatus},
    mps::{MpsControl, MpsServer, NoDaemon},
    nvml::{GpuProcess, GpuSample, Nvml},
    pipe_dirs::{PipeDirs, PipeMount},
    process::{Process, ProcessTable},
    state_dir::{DaemonId, SHARED_DAEMON},
};

/// What the monitor has done to the machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    TerminateClient(u32),
    Kill(u32),
    ReleaseEarly(u32),
    RestartMps,
    ShutDownServer,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum MpsFailure {
    #[default]
    None,
    NoDaemon,
    /// Every command returns an error.
    Errors,
    /// `terminate_client` never returns, as for a suspended client.
    TerminateHangs,
    /// No query returns while this process lives.
    HungBy(u32),
}

pub struct Machine {
    pub now: Instant,
    /// The living processes, with their owners.
    pub processes: BTreeMap<u32, Option<Owner>>,
    /// What NVML lists, dead or alive.
    pub on_gpu: Vec<GpuProcess>,
    pub server: Option<MpsServer>,
    /// `None` while the keeper is down.
    pub keeper: Option<DaemonStatus>,
    /// The servers of the extra daemons.
    pub extra_servers: BTreeMap<DaemonId, MpsServer>,
    /// Where each pipe directory leads.
    pub pipe_dirs: BTreeMap<u32, DaemonId>,
    pub quarantine_record: String,
    /// The processes whose pipe directory is not their own.
    pub pipe_mounts: BTreeMap<u32, PipeMount>,
    pub with_newer_libcuda: BTreeSet<u32>,
    /// What the monitor has told the keeper to hold.
    pub announced: BTreeSet<u32>,

    pub mps_failure: MpsFailure,
    pub gpu_is_lost: bool,
    pub check_fails: bool,
    /// Processes that take their time to exit after SIGKILL.
    pub slow_to_exit: BTreeSet<u32>,
    /// Processes whose exit has begun.
    pub exiting: BTreeSet<u32>,
    /// Processes whose forked children keep their GPU memory after their death.
    pub has_children: BTreeSet<u32>,

    pub allocations: Vec<Allocation>,
    pub managed_elsewhere: bool,

    pub actions: Vec<Action>,
    pub checks: u32,
    pub status: GpuStatus,
    pub events: Vec<GpuEvent>,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            now: Instant::now(),
            processes: BTreeMap::new(),
            on_gpu: Vec::new(),
            server: None,
            keeper: Some(DaemonStatus { up: true, extra_daemons: Some(BTreeMap::new()), ..DaemonStatus::default() }),
            extra_servers: BTreeMap::new(),
            pipe_dirs: BTreeMap::new(),
            quarantine_record: String::new(),
            pipe_mounts: BTreeMap::new(),
            with_newer_libcuda: BTreeSet::new(),
            announced: BTreeSet::new(),
            mps_failure: MpsFailure::None,
            gpu_is_lost: false,
            check_fails: false,
            slow_to_exit: BTreeSet::new(),
            exiting: BTreeSet::new(),
            has_children: BTreeSet::new(),
            allocations: Vec::new(),
            managed_elsewhere: false,
            actions: Vec::new(),
            checks: 0,
            status: GpuStatus::default(),
            events: Vec::new(),
        }
    }
}

impl Machine {
    /// Starts a process that does not use the GPU.
    pub fn spawn(&mut self, pid: u32, workload: &str) {
        self.processes.insert(pid, Some(owner(workload)));
    }

    pub fn spawn_outside_mps(&mut self, pid: u32, workload: &str, used_mib: u64) {
        self.spawn(pid, workload);
        self.on_gpu.push(GpuProcess { pid, used_mib, through_mps: false });
    }

    pub fn spawn_client(&mut self, pid: u32, workload: &str, used_mib: u64) {
        self.spawn(pid, workload);
        self.on_gpu.push(GpuProcess { pid, used_mib, through_mps: true });
        let new = MpsServer { pid: 900, in_fault: false, clients: Vec::new() };
        let server = match self
            .pipe_dirs
            .get(&allocation(workload, None).pipe_dir)
            .filter(|_| !self.pipe_mounts.contains_key(&pid))
        {
            None | Some(&SHARED_DAEMON) => self.server.get_or_insert(new),
            Some(daemon) => self.extra_servers.entry(*daemon).or_insert(new),
        };
        server.clients.push(pid);
        self.keeper.iter_mut().for_each(|keeper| keeper.held.push(pid));
    }

    /// The process is gone, and so is its GPU memory unless it has children.
    pub fn exit(&mut self, pid: u32) {
        self.processes.remove(&pid);
        if !self.has_children.contains(&pid) {
            self.on_gpu.retain(|process| process.pid != pid);
        }
        self.keeper.iter_mut().for_each(|keeper| keeper.held.retain(|held| *held != pid));
        for server in self.server.iter_mut().chain(self.extra_servers.values_mut()) {
            server.clients.retain(|client| *client != pid);
            server.in_fault &= !server.clients.is_empty();
        }
    }

    /// The process is gone, and the keeper holds its descriptors until [`Self::release`].
    pub fn die(&mut self, pid: u32) {
        self.has_children.insert(pid);
        self.exit(pid);
        self.keeper.iter_mut().for_each(|keeper| keeper.draining.push(pid));
    }

    pub fn release(&mut self, pid: u32) {
        self.on_gpu.retain(|process| process.pid != pid);
        self.keeper.iter_mut().for_each(|keeper| keeper.draining.retain(|dead| *dead != pid));
    }

    /// This client makes an illegal access, which faults its own server.
    pub fn fault_by(&mut self, pid: u32) {
        let mut servers = self.server.iter_mut().chain(self.extra_servers.values_mut());
        servers.find(|server| server.clients.contains(&pid)).unwrap().in_fault = true;
    }

    /// A client causes a fatal GPU error, which the daemon logs.
    pub fn fault(&mut self) {
        self.server.iter_mut().for_each(|server| server.in_fault = true);
        if let Some(keeper) = &mut self.keeper {
            (keeper.incidents, keeper.incident) = (keeper.incidents + 1, Some("logged".into()));
        }
    }

    pub fn living(&self) -> Vec<u32> {
        self.processes.keys().copied().collect()
    }

    fn kill(&mut self, pid: u32) {
        let is_client = self.server.as_ref().is_some_and(|server| server.clients.contains(&pid));
        let is_held = self.keeper.as_ref().is_some_and(|keeper| keeper.held.contains(&pid));
        if is_client && !is_held && !self.actions.contains(&Action::TerminateClient(pid)) {
            self.fault();
        }
        self.actions.push(Action::Kill(pid));
        if !self.slow_to_exit.contains(&pid) {
            self.exit(pid);
        }
    }

    fn reach_daemon(&self) -> anyhow::Result<()> {
        ensure!(self.mps_failure != MpsFailure::NoDaemon, NoDaemon);
        ensure!(self.mps_failure != MpsFailure::Errors, "the MPS daemon did not answer");
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Fake(Arc<Mutex<Machine>>);

impl Fake {
    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap()
    }
}

impl Nvml for Fake {
    fn gpu_count(&self) -> anyhow::Result<u32> {
        Ok(1)
    }

    fn gpu_info(&self, _: u32) -> anyhow::Result<GpuInfo> {
        ensure!(!self.machine().gpu_is_lost, "the GPU is lost");
        Ok(gpu_info())
    }

    fn sample(&self, _: &str) -> anyhow::Result<Option<GpuSample>> {
        let memory_mib = self.gpu_info(0)?.memory_mib;
        let processes = self.machine().on_gpu.clone();
        let used_mib = processes.iter().map(|process| process.used_mib).sum();
        Ok(Some(GpuSample { used_mib, free_mib: memory_mib - used_mib, utilization_percent: None, processes }))
    }

    fn watch_xids(&self, _: &str, _: &dyn Fn(u64)) {}
}

pub struct ExtraDaemon(pub Fake, pub DaemonId);

#[async_trait]
impl MpsControl for ExtraDaemon {
    async fn server(&self) -> anyhow::Result<Option<MpsServer>> {
        Ok(self.0.machine().extra_servers.get(&self.1).cloned())
    }

    async fn terminate_client(&self, pid: u32) -> anyhow::Result<()> {
        ensure!(self.server().await?.is_some_and(|server| server.clients.contains(&pid)), "not its client");
        self.0.terminate_client(pid).await
    }

    async fn shutdown_server(&self) -> anyhow::Result<()> {
        bail!("only the keeper stops an extra daemon")
    }
}

impl PipeDirs for Fake {
    fn point(&self, number: u32, daemon: DaemonId) -> io::Result<()> {
        self.machine().pipe_dirs.insert(number, daemon);
        Ok(())
    }

    fn load_record(&self) -> io::Result<String> {
        Ok(self.machine().quarantine_record.clone())
    }

    fn store_record(&self, record: &str) -> io::Result<()> {
        self.machine().quarantine_record = record.into();
        Ok(())
    }
}

#[async_trait]
impl MpsControl for Fake {
    async fn server(&self) -> anyhow::Result<Option<MpsServer>> {
        let is_hung = |machine: &Machine| matches!(machine.mps_failure, MpsFailure::HungBy(pid) if machine.processes.contains_key(&pid));
        while is_hung(&self.machine()) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let machine = self.machine();
        machine.reach_daemon().map(|()| machine.server.clone())
    }

    async fn terminate_client(&self, pid: u32) -> anyhow::Result<()> {
        if self.machine().mps_failure == MpsFailure::TerminateHangs {
            return pending().await;
        }
        let mut machine = self.machine();
        machine.reach_daemon().map(|()| machine.actions.push(Action::TerminateClient(pid)))
    }

    async fn shutdown_server(&self) -> anyhow::Result<()> {
        let mut machine = self.machine();
        machine.reach_daemon()?;
        machine.server.take_if(|server| server.clients.is_empty());
        machine.actions.push(Action::ShutDownServer);
        Ok(())
    }
}

#[async_trait]
impl KeeperClient for Fake {
    async fn send(&self, request: &DaemonRequest) -> anyhow::Result<DaemonStatus> {
        let mut machine = self.machine();
        let machine = &mut *machine;
        if let (Some(running), Some(wanted)) =
            (machine.keeper.as_mut().and_then(|k| k.extra_daemons.as_mut()), &request.extra_daemons)
        {
            // A daemon is up only at the request after the one that started it.
            *running = wanted
                .iter()
                .map(|id| (*id, DaemonStatus { up: running.contains_key(id), ..Default::default() }))
                .collect();
            let stopped: Vec<_> = machine.extra_servers.extract_if(.., |id, _| !wanted.contains(id)).collect();
            assert!(stopped.iter().all(|(_, server)| server.clients.is_empty()), "a daemon with clients was stopped");
        }
        machine.announced.extend(&request.clients);
        let Some(status) = machine.keeper.clone() else { bail!("connection refused") };
        if request.restart {
            (machine.server, machine.mps_failure) = (None, MpsFailure::None);
            machine.actions.push(Action::RestartMps);
        }
        machine.actions.extend(request.stopped.iter().copied().map(Action::ReleaseEarly));
        Ok(status)
    }
}

#[async_trait]
impl HealthCheck for Fake {
    async fn run(&self) -> anyhow::Result<()> {
        let mut machine = self.machine();
        machine.checks += 1;
        machine.reach_daemon()?;
        ensure!(!machine.check_fails, "the kernel gave a wrong answer");
        ensure!(machine.server.as_ref().is_none_or(|server| !server.in_fault), "CUDA_ERROR_MPS_SERVER_NOT_READY");
        Ok(())
    }
}

impl ProcessTable for Fake {
    fn pids(&self) -> io::Result<Vec<u32>> {
        Ok(self.machine().living())
    }

    fn open(&self, pid: u32) -> io::Result<Box<dyn Process>> {
        let owner = self.machine().processes.get(&pid).ok_or(io::ErrorKind::NotFound)?.clone();
        Ok(Box::new(FakeProcess { fake: self.clone(), pid, owner }))
    }
}

struct FakeProcess {
    fake: Fake,
    pid: u32,
    owner: Option<Owner>,
}

impl Process for FakeProcess {
    fn pid(&self) -> u32 {
        self.pid
    }

    /// A PID that now has another owner belongs to another process.
    fn has_exited(&self) -> bool {
        self.fake.machine().processes.get(&self.pid) != Some(&self.owner)
    }

    fn is_exiting(&self) -> bool {
        !self.has_exited() && self.fake.machine().exiting.contains(&self.pid)
    }

    fn owner(&self) -> Option<Owner> {
        self.owner.clone().filter(|_| !self.has_exited() && !self.is_exiting())
    }

    fn libcuda_version(&self) -> Option<String> {
        Some(if self.fake.machine().with_newer_libcuda.contains(&self.pid) { "595.45.04" } else { "580.178.04" }.into())
    }

    fn pipe_mount(&self) -> Option<PipeMount> {
        Some(self.fake.machine().pipe_mounts.get(&self.pid).copied().unwrap_or_default())
    }

    fn kill(&self) -> io::Result<()> {
        if self.has_exited() {
            return Err(io::ErrorKind::NotFound.into());
        }
        self.fake.machine().kill(self.pid);
        Ok(())
    }
}

impl Frontend for Fake {
    fn allocations(&mut self) -> Vec<Allocation> {
        self.machine().allocations.clone()
    }

    fn is_managed_elsewhere(&self) -> bool {
        self.machine().managed_elsewhere
    }

    fn is_active(&self, workload: &str) -> bool {
        self.machine().allocations.iter().any(|allocation| allocation.id.workload == workload)
    }

    fn publish(&mut self, status: &GpuStatus) {
        self.machine().status = status.clone();
    }

    fn record(&mut self, _: &GpuInfo, event: GpuEvent) {
        self.machine().events.push(event);
    }
}
