//! Words one share's status.

use gpushare_api::{
    GpuShareSpec,
    condition::{READY, Verdict},
    names::{ENABLED_LABEL, SHARE_LABEL},
    node::Attachment,
    share_status::{GpuShareStatus, MAX_LISTED, RunningPod, WaitingPod},
};
use k8s_openapi::jiff::Timestamp;

use super::{
    gpus::{Holding, Offers},
    pod::{SharePod, Wait},
    roster::{Counts, Group, Roster, Share},
};
use crate::watch::Key;

const MAX_SUMMARISED: usize = 4;

pub fn status(
    roster: &Roster,
    namespace: &str,
    group: &Group,
    share: &Share,
    offers: &Offers,
    now: Timestamp,
) -> GpuShareStatus {
    let find = |name: &String| roster.pod(&Key::new(namespace, name));
    let running: Vec<_> = group.troubled.iter().chain(&group.well).take(MAX_LISTED).filter_map(find).collect();
    let entries = running.iter().flat_map(|(pod, holdings)| {
        holdings.iter().map(|holding| RunningPod { outdated: pod.share.spec != share.spec, ..holding.entry.clone() })
    });
    let firsts: Vec<_> = running.iter().filter_map(|(_, holdings)| holdings.first().copied()).collect();
    let waiting = group.waiting.iter().take(MAX_LISTED);
    let counts = group.counts();
    let largest = (counts.waiting > 0).then(|| offers.to(&share.spec).unwrap_or_default());

    let mut status = GpuShareStatus {
        observed_generation: share.generation,
        conditions: Vec::new(),
        running_pods: counts.running,
        waiting_pods: counts.waiting,
        outdated_pods: group.admitted.iter().filter(|(spec, _)| *spec != share.spec).map(|(_, pods)| pods).sum(),
        summary: summary(&firsts, counts),
        largest_free_gib: largest.map(|largest| largest.free),
        largest_possible_gib: largest.map(|largest| largest.possible),
        pods: entries.take(MAX_LISTED).collect(),
        waiting: waiting
            .filter_map(|name| find(name).map(|(pod, holdings)| waiting_pod(name, pod, &holdings)))
            .collect(),
    };
    let worst = running.first().and_then(|(_, holdings)| holdings.iter().find(|held| held.entry.problem.is_some()));
    let mut ready =
        readiness(&status, worst.copied(), &share.spec, offers).into_condition(READY, &share.status.conditions, now);
    ready.observed_generation = share.generation;
    status.conditions.push(ready);
    status
}

fn summary(running: &[&Holding], counts: Counts) -> String {
    let place = |held: &&Holding| format!("{} ({}/gpu{})", held.entry.name, held.entry.node, held.gpu_index);
    let mut places: Vec<_> = running.iter().take(MAX_SUMMARISED).map(place).collect();
    if let more @ 1.. = counts.running as usize - places.len() {
        places.push(format!("{more} more"));
    }
    places.join(", ")
}

fn waiting_pod(name: &str, pod: &SharePod, holdings: &[&Holding]) -> WaitingPod {
    let sick = holdings.iter().find(|holding| !holding.is_healthy).and_then(|holding| holding.entry.problem.as_ref());
    let Wait { reason, message } = match (sick, &pod.wait) {
        (Some(problem), _) => Wait::new("GpuUnhealthy", problem),
        (None, Some(wait)) => wait.clone(),
        (None, None) => Wait::new("NotReported", "the pod has started, but its node's plugin has not reported its GPU"),
    };
    WaitingPod { name: name.into(), node: pod.node.clone(), reason, message }
}

fn readiness(status: &GpuShareStatus, worst: Option<&Holding>, spec: &GpuShareSpec, offers: &Offers) -> Verdict {
    if let Some(Holding { is_healthy, entry: RunningPod { name, mps, problem: Some(problem), .. }, .. }) = worst {
        let reason = match (is_healthy, mps) {
            (false, _) => "GpuUnhealthy",
            (true, Attachment::Outside) => "OutsideMps",
            (true, _) => "UnsafeComputeLimit",
        };
        return Verdict::no(reason, format!("pod {name}: {problem}"));
    }
    match (offers.to(spec), status.waiting.first()) {
        (None, _) if offers.is_empty() => Verdict::no(
            "NoGpus",
            format!("no node offers GPUs to share: label one {ENABLED_LABEL}=true, or see `kubectl get gpunodes`"),
        ),
        (None, _) => Verdict::no(
            "NoSuchModel",
            format!("no GPU is of the models {:?}: correct gpuModels from `kubectl get gpunodes`", spec.gpu_models),
        ),
        (Some(largest), _) if largest.possible < spec.memory.gib() => Verdict::no(
            "TooLarge",
            format!("no GPU can give {} GiB: lower memory to {}Gi or less", spec.memory.gib(), largest.possible),
        ),
        (_, Some(WaitingPod { name, reason, message, .. })) => {
            let others =
                if status.waiting_pods > 1 { format!(" (one of {})", status.waiting_pods) } else { String::new() };
            let cause = if message.is_empty() { reason } else { message };
            Verdict::no("PodsWaiting", format!("pod {name}{others} is waiting: {cause}"))
        }
        _ if status.running_pods == 0 => {
            Verdict::yes("NoPods", format!("a pod of this namespace joins with the label {SHARE_LABEL}"))
        }
        _ => Verdict::yes("PodsRunning", "every pod has a working GPU"),
    }
}
