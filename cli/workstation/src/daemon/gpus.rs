//! Finds the driver and the GPUs, and starts a GPU's MPS daemon and monitor when it is first needed.

use std::{
    collections::BTreeMap,
    env, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Result, anyhow, ensure};
use gpushare_api::gpu::Health;
use gpushare_node::{
    driver::{Driver, DriverError, DriverSearch},
    gpu::GpuInfo,
    health_check::KernelCheck,
    keeper::gpu::{GpuDaemons, Users},
    monitor::{self, Backends, StartGate},
    nvml::{Nvml, NvmlLibrary},
    pipe_dirs::PipeDirs,
    start_socket,
    state_dir::{DaemonId, SHARED_DAEMON, StateDir},
};
use tokio::{sync::watch, task::block_in_place};

use super::{
    booking::Card,
    frontend::{self, RunsFrontend},
    keeper::RunsKeeper,
    runs::Runs,
};
use crate::protocol::HOLD_SECONDS;

const DRIVER_ROOT_ENV: &str = "GPUSHARE_DRIVER_ROOT";
/// The first release whose MPS can both limit a client's memory and stop its work.
const OLDEST_DRIVER: u32 = 525;

pub struct Gpus {
    pub driver_version: String,
    pub state_dir: StateDir,
    driver: Driver,
    search: DriverSearch,
    nvml: Arc<dyn Nvml>,
    infos: Vec<GpuInfo>,
    /// By UUID.
    started: Mutex<BTreeMap<String, (StartGate, Arc<RunsKeeper>)>>,
}

impl Gpus {
    pub fn find(state: &Path) -> Result<Self> {
        let driver_root = env::var_os(DRIVER_ROOT_ENV).filter(|root| !root.is_empty()).map(PathBuf::from);
        let search = DriverSearch { host_root: "/".into(), driver_root, links_dir: state.join("driver") };
        let driver = search.find().map_err(|error| match error {
            DriverError::Missing(places) => {
                anyhow!("there is no NVIDIA driver under {places}: install it, or set {DRIVER_ROOT_ENV} to its folder")
            }
            DriverError::Incomplete(root, program) => anyhow!(
                "the NVIDIA driver in {} has no {program}: install its package nvidia-compute-utils (Ubuntu) or \
                 nvidia-cuda-mps (Debian)",
                root.display()
            ),
            other => other.into(),
        })?;
        let nvml = NvmlLibrary::load(&driver)?;
        let driver_version = nvml.driver_version.clone();
        let release = driver_version.split('.').next().and_then(|release| release.parse::<u32>().ok());
        ensure!(
            release.is_none_or(|release| release >= OLDEST_DRIVER),
            "the MPS of NVIDIA driver {driver_version} cannot enforce a share: install driver {OLDEST_DRIVER} or later"
        );
        let info = |index| match nvml.gpu_info(index) {
            // One user needs no multi-user server.
            Ok(info) => GpuInfo { whole_only: false, ..info },
            Err(error) => {
                GpuInfo { index, unsupported: Some(format!("NVML cannot read it: {error}")), ..GpuInfo::default() }
            }
        };
        let infos = (0..nvml.gpu_count()?).map(info).collect();
        let (state_dir, started) = (StateDir { path: state.into() }, Mutex::default());
        Ok(Self { driver_version, state_dir, driver, search, nvml: Arc::new(nvml), infos, started })
    }

    /// Each GPU, without its holders. Where no monitor knows better, all memory in use is another program's.
    pub fn cards(&self, runs: &watch::Sender<Runs>) -> Vec<Card> {
        let card = |info: &GpuInfo| {
            let status = runs.borrow().statuses.get(&info.uuid).filter(|status| status.first_check_done).cloned();
            let (external_mib, problem) = match status {
                _ if info.unsupported.is_some() => (0, info.unsupported.clone()),
                Some(status) => (status.external_mib, status.message.filter(|_| status.health == Health::Failed)),
                None => match block_in_place(|| self.nvml.sample(&info.uuid)) {
                    Ok(sample) => (sample.map_or(0, |sample| sample.used_mib), None),
                    Err(error) => (0, Some(format!("NVML cannot read it: {error}"))),
                },
            };
            Card { info: info.clone(), problem, external_gib: info.gib_lost_to(external_mib), holders: Vec::new() }
        };
        self.infos.iter().map(card).collect()
    }

    /// A run's processes use the MPS daemon's own folder, as they would without gpushare.
    pub fn pipe_dir(&self, gpu: &GpuInfo) -> PathBuf {
        self.state_dir.daemon_dir(&gpu.uuid, SHARED_DAEMON)
    }

    /// Starts the GPU's MPS daemon and monitor, unless they run.
    pub fn start(&self, gpu: &GpuInfo, runs: &watch::Sender<Runs>) -> StartGate {
        let start = || {
            let uuid = gpu.uuid.clone();
            let daemons = GpuDaemons::start(uuid.clone(), self.state_dir.clone(), self.search.clone(), Users::Own);
            let keeper = Arc::new(RunsKeeper::new(daemons, runs.clone()));
            let backends = Backends {
                keeper: keeper.clone(),
                pipe_dirs: Arc::new(NoPipeDirs),
                health_check: Arc::new(KernelCheck { driver: self.driver.clone(), client_dir: self.pipe_dir(gpu) }),
                ..Backends::real(
                    &uuid,
                    self.nvml.clone(),
                    &self.driver,
                    &self.state_dir,
                    frontend::processes(runs.clone()),
                )
            };
            let frontend = Box::new(RunsFrontend { gpu: gpu.clone(), runs: runs.clone() });
            tokio::spawn(backends.activity.clone().serve(self.state_dir.client_dir(&uuid), backends.processes.clone()));
            let (gate, monitor) = monitor::start(gpu.clone(), HOLD_SECONDS, backends, frontend);
            let asked = gate.clone();
            tokio::spawn(monitor);
            tokio::spawn(start_socket::serve(self.state_dir.client_dir(&uuid), move |pid| {
                asked.clone().cuda_start(pid)
            }));
            (gate, keeper)
        };
        self.started.lock().unwrap().entry(gpu.uuid.clone()).or_insert_with(start).0.clone()
    }

    pub fn stop_mps(&self) {
        self.started.lock().unwrap().values().for_each(|(_, keeper)| keeper.stop());
    }
}

/// Nothing restarts a run, so there is no quarantine, and every run joins the same daemon.
struct NoPipeDirs;

impl PipeDirs for NoPipeDirs {
    fn point(&self, _: u32, _: DaemonId) -> io::Result<()> {
        Ok(())
    }

    fn load_record(&self) -> io::Result<String> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn store_record(&self, _: &str) -> io::Result<()> {
        Ok(())
    }
}
