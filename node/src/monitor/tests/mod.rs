//! Tests of the whole monitor, on a fake machine and a fake clock.

mod busy_time;
mod contexts;
mod fakes;
mod killing;
mod memory_cap;
mod outsiders;
mod quarantine;
mod recovery;
mod releasing;

use std::{
    sync::{Arc, MutexGuard},
    time::Duration,
};

use gpushare_api::gpu::{Health, Mode};
use tokio::sync::oneshot;

use self::fakes::{ExtraDaemon, Fake, Machine};
use super::{Backends, GpuEvent, GpuStatus, cuda_start::CudaStart, poll::Monitor, start_gate::StartConditions};
use crate::{
    activity::Activity,
    fixtures::{allocation, gpu_info},
    mps::MpsControl,
    state_dir::SHARED_DAEMON,
};

struct Harness {
    fake: Fake,
    monitor: Monitor,
    activity: Activity,
}

impl Harness {
    /// A monitor that has not polled yet. The workloads `a` and `b` each have a share of 4 GiB.
    fn new(hold_seconds: u64) -> Self {
        let fake = Fake::default();
        fake.machine().allocations = vec![allocation("a", Some(4)), allocation("b", Some(4))];
        Self::on(fake, hold_seconds)
    }

    fn on(fake: Fake, hold_seconds: u64) -> Self {
        let (shared, clock, daemons) = (Arc::new(fake.clone()), fake.clone(), fake.clone());
        let backends = Backends {
            nvml: shared.clone(),
            mps: Arc::new(move |id| -> Arc<dyn MpsControl> {
                if id == SHARED_DAEMON { Arc::new(daemons.clone()) } else { Arc::new(ExtraDaemon(daemons.clone(), id)) }
            }),
            pipe_dirs: shared.clone(),
            keeper: shared.clone(),
            health_check: shared.clone(),
            processes: shared,
            activity: Activity::default(),
            clock: Arc::new(move || clock.machine().now),
        };
        let activity = backends.activity.clone();
        Self { activity, monitor: Monitor::new(gpu_info(), hold_seconds, backends, Box::new(fake.clone())), fake }
    }

    /// As [`Harness::new`], once the GPU has passed its first health check.
    async fn healthy() -> Self {
        let mut harness = Self::new(5);
        harness.poll_until(Health::Healthy).await;
        harness
    }

    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.fake.machine()
    }

    fn status(&self) -> GpuStatus {
        self.machine().status.clone()
    }

    fn take_events(&self) -> Vec<GpuEvent> {
        std::mem::take(&mut self.machine().events)
    }

    /// Moves the clock on by half a second, and polls on behalf of the containers that are `starting`.
    async fn poll_for(&mut self, starting: &[Mode]) -> Option<StartConditions> {
        self.machine().now += Duration::from_millis(500);
        let conditions = self.monitor.poll(starting).await;
        // Lets a health check run that this poll has started.
        tokio::task::yield_now().await;
        conditions
    }

    /// Starts a process that asks to start CUDA. The returned function says whether it is still waiting.
    fn start_cuda(&mut self, pid: u32, workload: &str) -> impl FnMut() -> bool + use<> {
        let (reply, mut response) = oneshot::channel();
        self.machine().spawn(pid, workload);
        self.monitor.on_cuda_start(CudaStart { pid, reply });
        move || response.try_recv() == Err(oneshot::error::TryRecvError::Empty)
    }

    async fn poll(&mut self) {
        self.poll_for(&[]).await;
    }

    async fn poll_for_seconds(&mut self, seconds: u32) {
        for _ in 0..2 * seconds {
            self.poll().await;
        }
    }

    async fn poll_until(&mut self, health: Health) {
        for _ in 0..100 {
            self.poll().await;
            if self.status().health == health {
                return;
            }
        }
        panic!("the GPU did not become {health:?}: {:?}", self.status());
    }
}
