//! Delays a container's start until its GPU is healthy and the memory of exited processes is free.
//!
//! The front end calls [`StartGate::wait`]. That asks the GPU's monitor for a new poll, and again until the resulting
//! [`StartConditions`] allow the start. [`StartGate::cuda_start`] is the same for one process of a running container.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use gpushare_api::gpu::Mode;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{cuda_start::CudaStart, outsiders::newer_libcuda};
use crate::{process::ProcessTable, start_socket::StartAnswer};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Each makes the monitor poll at once.
pub(super) enum Request {
    Container(StartRequest),
    Process(CudaStart),
}

/// Asks a monitor to poll now, for a container that is about to start.
pub(super) struct StartRequest {
    pub mode: Mode,
    pub reply: oneshot::Sender<StartConditions>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct StartConditions {
    /// Why the GPU is not healthy.
    pub unhealthy: Option<String>,
    /// The processes that still have GPU memory, although they are dead or their workload was deleted.
    pub releasing: BTreeSet<u32>,
    /// No container is likely to need that memory.
    pub has_room: bool,
}

impl StartConditions {
    /// Why a container cannot start yet. It waits only for the processes in `awaited`, which were releasing memory when
    /// it first asked. If later ones counted too, a busy GPU could keep it waiting for ever.
    pub fn blocker(&self, mode: Mode, awaited: &BTreeSet<u32>) -> Option<String> {
        let may_start = (mode == Mode::Shared && self.has_room) || self.releasing.is_disjoint(awaited);
        let wait = || "the memory of an exited process is held until its kernels have finished".to_owned();
        self.unhealthy.clone().or_else(|| (!may_start).then(wait))
    }
}

/// A handle on one GPU's monitor.
#[derive(Clone)]
pub struct StartGate {
    pub(super) requests: mpsc::UnboundedSender<Request>,
    pub(super) processes: Arc<dyn ProcessTable>,
    pub(super) driver_version: String,
    /// The longest that a process waits.
    pub(super) cuda_start_limit: Duration,
}

impl StartGate {
    /// Waits until the process may start CUDA, and says how.
    pub async fn cuda_start(self, pid: u32) -> StartAnswer {
        let driver = &self.driver_version;
        if let Some(version) = self.processes.open(pid).ok().and_then(|process| newer_libcuda(&*process, driver)) {
            return StartAnswer::GoOutsideMps(format!(
                "this process runs without MPS, because its libcuda {version} is newer than the driver {driver}"
            ));
        }
        let (reply, response) = oneshot::channel();
        if self.requests.send(Request::Process(CudaStart { pid, reply })).is_ok() {
            let _ = timeout(self.cuda_start_limit, response).await;
        }
        StartAnswer::Go
    }

    /// Waits until a container may start on the GPU in this mode. After `limit`, says why it still may not.
    pub async fn wait(&self, mode: Mode, limit: Duration) -> Result<(), String> {
        let mut blocker = "it does not answer".to_owned();
        let wait = async {
            let mut awaited = None;
            loop {
                let (reply, response) = oneshot::channel();
                self.requests.send(Request::Container(StartRequest { mode, reply })).ok()?;
                let conditions = response.await.ok()?;
                match conditions.blocker(mode, awaited.get_or_insert_with(|| conditions.releasing.clone())) {
                    Some(found) => blocker = found,
                    None => return Some(()),
                }
                sleep(RETRY_INTERVAL).await;
            }
        };
        timeout(limit, wait).await.ok().flatten().ok_or(blocker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_waits_only_for_memory_that_it_may_need() {
        let waits = |mode, has_room, first: u32| {
            let conditions = StartConditions { unhealthy: None, releasing: [1].into(), has_room };
            conditions.blocker(mode, &[first].into()).is_some()
        };
        assert!(waits(Mode::Shared, false, 1) && waits(Mode::Whole, true, 1));
        assert!(!waits(Mode::Shared, true, 1) && !waits(Mode::Shared, false, 2));
    }

    #[test]
    fn nothing_starts_on_an_unhealthy_gpu() {
        let conditions = StartConditions { unhealthy: Some("faulted".into()), has_room: true, releasing: [].into() };
        assert_eq!(conditions.blocker(Mode::Shared, &BTreeSet::new()).unwrap(), "faulted");
    }
}
