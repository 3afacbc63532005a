//! One fake for all of a monitor's backends and for its front end. A test edits the [`Machine`] to make a part fail.
//!
//! It follows the real driver where the monitor depends on it: a server stays in `FAULT` until its last client has
//! exited, and killing a client whose work was neither stopped nor protected by the keeper faults the server.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use anyhow::{bail, ensure};
use async_trait::async_trait;

use crate::{
    allocation::{Allocation, Owner},
    fixtures::{gpu_info, owner},
    gpu::GpuInfo,
    health_check::HealthCheck,
    keeper::{
        client::KeeperClient,
        protocol::{DaemonRequest, DaemonStatus},
    },
    monitor::{Frontend, GpuEvent, GpuStatus},
    mps::{MpsControl, MpsServer, NoDaemon},
    nvml::{GpuProcess, GpuSample, Nvml},
    process::{Process, ProcessTable},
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

    pub mps_failure: MpsFailure,
    pub gpu_is_lost: bool,
    pub check_fails: bool,
    /// Processes that take their time to exit after SIGKILL.
    pub slow_to_exit: BTreeSet<u32>,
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
            keeper: Some(DaemonStatus { up: true, ..DaemonStatus::default() }),
            mps_failure: MpsFailure::None,
            gpu_is_lost: false,
            check_fails: false,
            slow_to_exit: BTreeSet::new(),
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
        self.server.get_or_insert(MpsServer { pid: 900, in_fault: false, clients: Vec::new() }).clients.push(pid);
        self.keeper.iter_mut().for_each(|keeper| keeper.held.push(pid));
    }

    /// The process is gone, and so is its GPU memory unless it has children.
    pub fn exit(&mut self, pid: u32) {
        self.processes.remove(&pid);
        if !self.has_children.contains(&pid) {
            self.on_gpu.retain(|process| process.pid != pid);
        }
        self.keeper.iter_mut().for_each(|keeper| keeper.held.retain(|held| *held != pid));
        if let Some(server) = &mut self.server {
            server.clients.retain(|client| *client != pid);
            server.in_fault &= !server.clients.is_empty();
        }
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

#[async_trait]
impl MpsControl for Fake {
    async fn server(&self) -> anyhow::Result<Option<MpsServer>> {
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

    fn owner(&self) -> Option<Owner> {
        self.owner.clone().filter(|_| !self.has_exited())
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
