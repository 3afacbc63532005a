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
    /// The processes that still have GPU memory, although they are exiting or dead, or their workload was deleted.
    pub releasing: BTreeSet<u32>,
    /// No container is likely to need that memory.
    pub has_room: bool,
}

/// A container that waits to start.
pub(super) struct Waiter {
    mode: Mode,
    /// The processes that were releasing memory when it first found the GPU healthy. If later ones counted too, a busy
    /// GPU could keep it waiting for ever.
    awaited: Option<BTreeSet<u32>>,
}

impl Waiter {
    pub fn new(mode: Mode) -> Self {
        Self { mode, awaited: None }
    }

    /// Why it cannot start yet.
    pub fn blocker(&mut self, conditions: StartConditions) -> Option<String> {
        let StartConditions { unhealthy, releasing, has_room } = conditions;
        if unhealthy.is_some() {
            self.awaited = None;
            return unhealthy;
        }
        let awaited = self.awaited.get_or_insert_with(|| releasing.clone());
        let may_start = (self.mode == Mode::Shared && has_room) || releasing.is_disjoint(awaited);
        (!may_start).then(|| "the memory of a stopped process is not free yet".to_owned())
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
            let mut waiter = Waiter::new(mode);
            loop {
                let (reply, response) = oneshot::channel();
                self.requests.send(Request::Container(StartRequest { mode, reply })).ok()?;
                match waiter.blocker(response.await.ok()?) {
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

    fn releasing(pid: u32, has_room: bool) -> StartConditions {
        StartConditions { unhealthy: None, releasing: [pid].into(), has_room }
    }

    #[test]
    fn a_container_waits_only_for_memory_that_it_may_need() {
        let waits = |mode, has_room| Waiter::new(mode).blocker(releasing(1, has_room)).is_some();
        assert_eq!(
            [waits(Mode::Shared, false), waits(Mode::Whole, true), waits(Mode::Shared, true)],
            [true, true, false]
        );
    }

    #[test]
    fn it_does_not_wait_for_processes_that_exit_later() {
        let mut waiter = Waiter::new(Mode::Shared);
        assert_eq!([1, 1, 2].map(|pid| waiter.blocker(releasing(pid, false)).is_some()), [true, true, false]);
    }

    #[test]
    fn it_waits_for_an_unhealthy_gpu_and_then_for_the_processes_that_exited_meanwhile() {
        let mut waiter = Waiter::new(Mode::Shared);
        let faulted = StartConditions { unhealthy: Some("faulted".into()), ..releasing(1, true) };
        assert_eq!(waiter.blocker(faulted).unwrap(), "faulted");
        assert!(waiter.blocker(releasing(2, false)).is_some());
    }
}
