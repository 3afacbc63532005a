//! All that a monitor uses of the machine, each behind a trait.

use std::{sync::Arc, time::Instant};

use crate::{
    driver::Driver,
    health_check::{HealthCheck, KernelCheck},
    keeper::client::{KeeperClient, KeeperSocket},
    mps::{ControlProgram, MpsControl},
    nvml::Nvml,
    process::{ProcFs, ProcessTable},
    state_dir::StateDir,
};

#[derive(Clone)]
pub struct Backends {
    pub nvml: Arc<dyn Nvml>,
    pub mps: Arc<dyn MpsControl>,
    pub keeper: Arc<dyn KeeperClient>,
    pub health_check: Arc<dyn HealthCheck>,
    pub processes: Arc<dyn ProcessTable>,
    pub clock: Arc<dyn Fn() -> Instant + Send + Sync>,
}

impl Backends {
    /// The real ones, for the GPU with this UUID.
    pub fn real(uuid: &str, nvml: Arc<dyn Nvml>, driver: &Driver, state_dir: &StateDir, processes: ProcFs) -> Self {
        Self {
            nvml,
            mps: Arc::new(ControlProgram { driver: driver.clone(), daemon_dir: state_dir.daemon_dir(uuid) }),
            keeper: Arc::new(KeeperSocket(state_dir.keeper_socket())),
            health_check: Arc::new(KernelCheck { driver: driver.clone(), client_dir: state_dir.client_dir(uuid) }),
            processes: Arc::new(processes),
            clock: Arc::new(Instant::now),
        }
    }

    pub(super) fn now(&self) -> Instant {
        (self.clock)()
    }
}
