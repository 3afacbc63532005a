//! Monitors one GPU. Each GPU has its own task, so that a problem on one never delays another.
//!
//! Twice a second, and whenever a container waits at the [`StartGate`], the monitor polls:
//!
//! 1. It reads the allocations from the [`Frontend`], the GPU's processes from NVML, and the keeper's status.
//! 2. `usage` and `orphans` attribute the GPU's memory to containers, and `memory_cap` kills what is over its share.
//! 3. `fault` decides whether MPS has broken its clients, and `recovery` kills those that it has.
//! 4. `health` decides whether the GPU is healthy, and when a health check runs.
//! 5. It sends the [`GpuStatus`] and any [`GpuEvent`]s to the front end, and answers the waiting containers.

mod backends;
mod fault;
mod frontend;
mod health;
mod killer;
mod memory_cap;
mod orphans;
mod poll;
mod recovery;
mod sampler;
mod start_gate;
#[cfg(test)]
mod tests;
mod usage;

use std::{thread, time::Duration};

use tokio::{sync::mpsc, time::timeout};

pub use self::{
    backends::Backends,
    frontend::{ContainerUsage, Frontend, GpuEvent, GpuStatus, KillProtection},
    start_gate::StartGate,
};
use self::{poll::Monitor, start_gate::StartRequest};
use crate::gpu::GpuInfo;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Used while the GPU is starting or recovering, because containers are waiting for it.
const RECOVERY_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Publishes the GPU's first status. Returns its start gate, and the task that monitors it and never finishes.
///
/// `hold_seconds` is how long the keeper holds a dead client's descriptors. With 0 it does not.
pub fn start(
    gpu: GpuInfo,
    hold_seconds: u64,
    backends: Backends,
    frontend: Box<dyn Frontend>,
) -> (StartGate, impl Future<Output = ()> + Send) {
    let (gate, mut start_requests) = mpsc::unbounded_channel::<StartRequest>();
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
            let interval = if monitor.is_recovering() { RECOVERY_POLL_INTERVAL } else { POLL_INTERVAL };
            let _ = timeout(interval, start_requests.recv_many(&mut waiting, 64)).await;
        }
    };
    (StartGate(gate), task)
}
