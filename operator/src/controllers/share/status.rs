//! Builds one share's whole status, with its `Ready` condition, from a [`StatusInput`].

use gpushare_api::{
    GpuShareSpec,
    condition::{READY, Verdict},
    names::{ENABLED_LABEL, SHARE_LABEL},
    node::Attachment,
    pod::WaitingState,
    reason::{ShareReadyReason, WaitingReason},
    share_status::{GpuShareStatus, MAX_LISTED, RunningPod, WaitingPod},
};
use k8s_openapi::jiff::Timestamp;

use super::{
    gpus::{ContainerGpu, MemoryByModel},
    pod::SharePod,
};

const MAX_SUMMARISED: usize = 4;

/// A GpuShare as the API server has it.
pub struct StoredShare {
    pub uid: String,
    pub generation: Option<i64>,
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
    pub memory: &'a MemoryByModel,
}

pub fn build(input: &StatusInput, now: Timestamp) -> GpuShareStatus {
    let StatusInput { share, counts, outdated_pods, running, waiting, memory } = input;
    let entries = running.iter().flat_map(|PodWithGpus { pod, containers, .. }| {
        let outdated = pod.share.spec != share.spec;
        containers.iter().map(move |container| RunningPod { outdated, ..container.entry.clone() })
    });
    let first_containers: Vec<_> = running.iter().filter_map(|pod| pod.containers.first().copied()).collect();
    let largest = (counts.waiting > 0).then(|| memory.for_share(&share.spec).unwrap_or_default());

    let mut status = GpuShareStatus {
        observed_generation: share.generation,
        conditions: Vec::new(),
        running_pods: counts.running,
        waiting_pods: counts.waiting,
        outdated_pods: *outdated_pods,
        summary: summary(&first_containers, *counts),
        largest_free_gib: largest.map(|largest| largest.free),
        largest_possible_gib: largest.map(|largest| largest.possible),
        pods: entries.take(MAX_LISTED).collect(),
        waiting: waiting.iter().map(waiting_pod).collect(),
    };
    let worst =
        running.first().and_then(|pod| pod.containers.iter().find(|container| container.entry.problem.is_some()));
    let mut ready =
        readiness(&status, worst.copied(), &share.spec, memory).into_condition(READY, &share.status.conditions, now);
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
    let WaitingState { reason, message } = match (unhealthy, &pod.waiting) {
        (Some(problem), _) => WaitingState::new(WaitingReason::GpuUnhealthy.into(), problem),
        (None, Some(waiting)) => waiting.clone(),
        (None, None) => WaitingState::new(
            WaitingReason::NotReported.into(),
            "the pod has started, but its node's plugin has not reported its GPU",
        ),
    };
    WaitingPod { name: (*name).into(), node: pod.node.clone(), reason, message }
}

fn readiness(
    status: &GpuShareStatus,
    worst: Option<&ContainerGpu>,
    spec: &GpuShareSpec,
    memory: &MemoryByModel,
) -> Verdict {
    if let Some(ContainerGpu {
        is_healthy,
        plugin_is_gone,
        entry: RunningPod { name, mps, problem: Some(problem), .. },
        ..
    }) = worst
    {
        let reason = match (is_healthy, mps) {
            _ if *plugin_is_gone => ShareReadyReason::PluginGone,
            (false, _) => ShareReadyReason::GpuUnhealthy,
            (true, Attachment::Outside) => ShareReadyReason::OutsideMps,
            (true, _) => ShareReadyReason::UnsafeComputeLimit,
        };
        return Verdict::no(reason, format!("pod {name}: {problem}"));
    }
    match (memory.for_share(spec), status.waiting.first()) {
        (None, _) if memory.is_empty() => Verdict::no(
            ShareReadyReason::NoGpus,
            format!("no node offers GPUs to share: label one {ENABLED_LABEL}=true, or see `kubectl get gpunodes`"),
        ),
        (None, _) => Verdict::no(
            ShareReadyReason::NoSuchModel,
            format!("no GPU is of the models {:?}: correct gpuModels from `kubectl get gpunodes`", spec.gpu_models),
        ),
        (Some(largest), _) if largest.possible < spec.memory.gib() => Verdict::no(
            ShareReadyReason::TooLarge,
            format!("no GPU can give {} GiB: lower memory to {}Gi or less", spec.memory.gib(), largest.possible),
        ),
        (_, Some(WaitingPod { name, reason, message, .. })) => {
            let others =
                if status.waiting_pods > 1 { format!(" (one of {})", status.waiting_pods) } else { String::new() };
            let cause = if message.is_empty() { reason } else { message };
            Verdict::no(ShareReadyReason::PodsWaiting, format!("pod {name}{others} is waiting: {cause}"))
        }
        _ if status.running_pods == 0 => Verdict::yes(
            ShareReadyReason::NoPods,
            format!("a pod of this namespace joins with the label {SHARE_LABEL}"),
        ),
        _ => Verdict::yes(ShareReadyReason::PodsRunning, "every pod has a working GPU"),
    }
}
