//! All that a monitor uses of the machine. Whatever does I/O is behind a trait.

use std::{sync::Arc, time::Instant};

use crate::{
    activity::Activity,
    driver::Driver,
    health_check::{HealthCheck, KernelCheck},
    keeper::client::{KeeperClient, KeeperSocket},
    mps::{ControlProgram, MpsControl},
    nvml::Nvml,
    pipe_dirs::{GpuPipeDirs, PipeDirs},
    process::{ProcFs, ProcessTable},
    state_dir::{DaemonId, StateDir},
};

#[derive(Clone)]
pub struct Backends {
    pub nvml: Arc<dyn Nvml>,
    /// Gives the control of one of the GPU's daemons.
    pub mps: Arc<dyn Fn(DaemonId) -> Arc<dyn MpsControl> + Send + Sync>,
    pub pipe_dirs: Arc<dyn PipeDirs>,
    pub keeper: Arc<dyn KeeperClient>,
    pub health_check: Arc<dyn HealthCheck>,
    pub processes: Arc<dyn ProcessTable>,
    /// The front end serves its socket.
    pub activity: Activity,
    pub clock: Arc<dyn Fn() -> Instant + Send + Sync>,
}

impl Backends {
    /// The real ones, for the GPU with this UUID.
    pub fn real(uuid: &str, nvml: Arc<dyn Nvml>, driver: &Driver, state_dir: &StateDir, processes: ProcFs) -> Self {
        Self {
            nvml,
            mps: Arc::new({
                let (driver, state_dir, uuid) = (driver.clone(), state_dir.clone(), uuid.to_owned());
                move |id| {
                    Arc::new(ControlProgram { driver: driver.clone(), daemon_dir: state_dir.daemon_dir(&uuid, id) })
                }
            }),
            pipe_dirs: Arc::new(GpuPipeDirs(state_dir.clone(), uuid.into())),
            keeper: Arc::new(KeeperSocket(state_dir.keeper_socket())),
            health_check: Arc::new(KernelCheck { driver: driver.clone(), client_dir: state_dir.client_dir(uuid) }),
            processes: Arc::new(processes),
            activity: Activity::default(),
            clock: Arc::new(Instant::now),
        }
    }

    pub(super) fn is_alive(&self, pid: u32) -> bool {
        self.processes.open(pid).is_ok_and(|process| !process.has_exited())
    }

    pub(super) fn is_exiting(&self, pid: u32) -> bool {
        self.processes.open(pid).is_ok_and(|process| process.is_exiting())
    }

    pub(super) fn is_running(&self, pid: u32) -> bool {
        !self.is_exiting(pid) && self.is_alive(pid)
    }

    pub(super) fn now(&self) -> Instant {
        (self.clock)()
    }
}
