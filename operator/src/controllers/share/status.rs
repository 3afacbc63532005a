//! Builds one share's whole status, with its `Ready` condition, from a [`StatusInput`].

use gpushare_api::{
    GpuShareSpec,
    condition::READY,
    pod::WaitingState,
    reason::WaitingReason,
    share_status::{BlockedWorkload, GpuShareStatus, MAX_LISTED, RunningPod, WaitingPod},
};
use k8s_openapi::jiff::Timestamp;

use super::{gpus::ContainerGpu, pod::SharePod, readiness, room::Room};

const MAX_SUMMARISED: usize = 4;

/// A GpuShare as the API server has it.
pub struct StoredShare {
    pub uid: String,
    pub generation: Option<i64>,
    /// When it was created or last edited.
    pub changed: Timestamp,
    pub spec: GpuShareSpec,
    pub status: GpuShareStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PodCounts {
    pub running: u32,
    pub waiting: u32,
}

/// A pod, and its containers as its node's GpuNode reports them.
pub struct PodWithGpus<'a> {
    pub name: &'a str,
    pub pod: &'a SharePod,
    pub containers: Vec<&'a ContainerGpu>,
}

pub struct StatusInput<'a> {
    pub share: &'a StoredShare,
    pub counts: PodCounts,
    pub outdated_pods: u32,
    /// The first [`MAX_LISTED`] running pods, those with a problem first.
    pub running: Vec<PodWithGpus<'a>>,
    /// The first [`MAX_LISTED`] waiting pods.
    pub waiting: Vec<PodWithGpus<'a>>,
    pub room: &'a Room,
    pub blocked: Vec<BlockedWorkload>,
}

pub fn build(input: &StatusInput, now: Timestamp) -> GpuShareStatus {
    let StatusInput { share, counts, outdated_pods, running, waiting, room, blocked } = input;
    let entries = running.iter().flat_map(|PodWithGpus { pod, containers, .. }| {
        let outdated = pod.share.spec != share.spec;
        containers.iter().map(move |container| RunningPod { outdated, ..container.entry.clone() })
    });
    let first_containers: Vec<_> = running.iter().filter_map(|pod| pod.containers.first().copied()).collect();

    let mut status = GpuShareStatus {
        observed_generation: share.generation,
        conditions: Vec::new(),
        running_pods: counts.running,
        waiting_pods: counts.waiting,
        outdated_pods: *outdated_pods,
        summary: summary(&first_containers, *counts),
        largest_free_gib: Some(room.free_gib),
        largest_possible_gib: Some(room.largest.unwrap_or_default().possible),
        room_for_pods: Some(room.pods),
        room_limited_by: Some(room.limit),
        quota: room.quota.clone(),
        isolated_gpus: room.isolated_gpus,
        pods: entries.take(MAX_LISTED).collect(),
        waiting: waiting.iter().map(waiting_pod).collect(),
        blocked_workloads: blocked.clone(),
    };
    let worst =
        running.first().and_then(|pod| pod.containers.iter().find(|container| container.entry.problem.is_some()));
    let mut ready = readiness::decide(&status, worst.copied(), &share.spec, room).into_condition(
        READY,
        &share.status.conditions,
        now,
    );
    ready.observed_generation = share.generation;
    status.conditions.push(ready);
    status
}

fn summary(running: &[&ContainerGpu], counts: PodCounts) -> String {
    let place = |container: &&ContainerGpu| {
        format!("{} ({}/gpu{})", container.entry.name, container.entry.node, container.gpu_index)
    };
    let mut places: Vec<_> = running.iter().take(MAX_SUMMARISED).map(place).collect();
    if let more @ 1.. = counts.running as usize - places.len() {
        places.push(format!("{more} more"));
    }
    places.join(", ")
}

fn waiting_pod(PodWithGpus { name, pod, containers }: &PodWithGpus) -> WaitingPod {
    let unhealthy = containers
        .iter()
        .find(|container| !container.is_healthy)
        .and_then(|container| container.entry.problem.as_ref());
    let blocked = containers.iter().find_map(|container| container.blocked.as_ref());
    let WaitingState { reason, message } = match (blocked, unhealthy, &pod.waiting) {
        (Some(cause), ..) => WaitingState::new(WaitingReason::GpuNotAllowed.into(), cause),
        (None, Some(problem), _) => WaitingState::new(WaitingReason::GpuUnhealthy.into(), problem),
        (None, None, Some(waiting)) => waiting.clone(),
        (None, None, None) => WaitingState::new(
            WaitingReason::NotReported.into(),
            "the pod has started, but its node's plugin has not reported its GPU",
        ),
    };
    WaitingPod { name: (*name).into(), node: pod.node.clone(), reason, message }
}
