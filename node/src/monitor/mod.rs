//! Monitors one GPU. Each GPU has its own task, so that a problem on one never delays another.
//!
//! Twice a second, and whenever a container or a process waits at the [`StartGate`], the monitor polls:
//!
//! 1. It reads the allocations from the [`Frontend`], the GPU's processes from NVML, and the keeper's status.
//! 2. `listed`, `usage`, `orphans` and `clients` attribute the GPU's memory to containers, and `external` finds the
//!    rest. That makes a `snapshot`. `busy_time` adds what the processes have reported.
//! 3. `memory_cap` kills what is over its share, and `contexts` what would leave a neighbour no context. `outsiders`
//!    reports processes outside MPS.
//! 4. `daemons` and `fault` decide whether MPS has broken its clients, and `recovery` kills those that it has.
//! 5. If faults repeat, `quarantine` looks for their cause, and `separation` moves workloads between MPS daemons.
//! 6. `health` decides whether the GPU is healthy, and when a health check runs.
//! 7. `reporter` sends the [`GpuStatus`] and any [`GpuEvent`]s to the front end. The waiting containers are
//!    answered, and `cuda_start` answers the waiting processes.

mod backends;
mod busy_time;
mod clients;
mod contexts;
mod cuda_start;
mod daemons;
mod external;
mod fault;
mod frontend;
mod health;
mod killer;
mod listed;
mod memory_cap;
mod orphans;
mod outsiders;
mod poll;
mod protection;
mod quarantine;
mod recovery;
mod reporter;
mod safe_kill;
mod sampler;
mod separation;
mod snapshot;
mod start_gate;
#[cfg(test)]
mod tests;
mod usage;

use std::{thread, time::Duration};

use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

pub use self::{
    backends::Backends,
    frontend::{ContainerUsage, Frontend, GpuEvent, GpuStatus, KillProtection, QuarantineStatus},
    start_gate::StartGate,
};
use self::{
    poll::Monitor,
    start_gate::{Request, StartRequest},
};
use crate::gpu::GpuInfo;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Used while the GPU is starting or recovering, or a process waits to start CUDA.
const RECOVERY_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// However many processes start CUDA, polls are this far apart.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A process waits to start CUDA for at most this long, plus three times the keeper's hold.
const CUDA_START_LIMIT: Duration = Duration::from_secs(15);

/// Publishes the GPU's first status. Returns its start gate, and the task that monitors it and never finishes.
///
/// `hold_seconds` is how long the keeper holds a dead client's descriptors. With 0 it does not.
pub fn start(
    gpu: GpuInfo,
    hold_seconds: u64,
    backends: Backends,
    frontend: Box<dyn Frontend>,
) -> (StartGate, impl Future<Output = ()> + Send) {
    let (requests, mut start_requests) = mpsc::unbounded_channel();
    let gate = StartGate {
        requests,
        processes: backends.processes.clone(),
        driver_version: gpu.driver_version.clone(),
        cuda_start_limit: CUDA_START_LIMIT + 3 * Duration::from_secs(hold_seconds),
    };
    let (send_xid, mut xids) = mpsc::unbounded_channel();
    let (nvml, uuid) = (backends.nvml.clone(), gpu.uuid.clone());
    let mut monitor = Monitor::new(gpu, hold_seconds, backends, frontend);
    // While the task has a sender of its own, the channel stays open even if the front end drops every gate.
    let keep_open = gate.clone();
    let task = async move {
        let _keep_open = keep_open;
        thread::spawn(move || nvml.watch_xids(&uuid, &|xid| send_xid.send(xid).unwrap_or(())));
        let mut waiting: Vec<StartRequest> = Vec::new();
        loop {
            while let Ok(xid) = xids.try_recv() {
                monitor.on_xid(xid);
            }
            let starting: Vec<_> = waiting.iter().map(|request| request.mode).collect();
            if let Some(conditions) = monitor.poll(&starting).await {
                for request in waiting.drain(..) {
                    // The container may have stopped waiting.
                    let _ = request.reply.send(conditions.clone());
                }
            }
            let interval = if monitor.is_awaited() { RECOVERY_POLL_INTERVAL } else { POLL_INTERVAL };
            let mut received = Vec::new();
            sleep(MIN_POLL_INTERVAL).await;
            let _ = timeout(interval - MIN_POLL_INTERVAL, start_requests.recv_many(&mut received, 64)).await;
            for request in received {
                match request {
                    Request::Container(request) => waiting.push(request),
                    Request::Process(start) => monitor.on_cuda_start(start),
                }
            }
        }
    };
    (gate, task)
}
