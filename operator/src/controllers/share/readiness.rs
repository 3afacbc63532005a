//! Decides a share's condition `Ready`. It names the one cause that is to be cured first.

use gpushare_api::{
    GpuShareSpec,
    condition::Verdict,
    names::{ENABLED_LABEL, SHARE_LABEL},
    node::Attachment,
    reason::{ShareReadyReason, WorkloadReason},
    share_status::{BlockedWorkload, GpuShareStatus, WaitingPod},
};

use super::{gpus::ContainerGpu, room::Room};

/// `worst` is a running container that has a problem.
pub fn decide(status: &GpuShareStatus, worst: Option<&ContainerGpu>, spec: &GpuShareSpec, room: &Room) -> Verdict {
    let trouble = worst.and_then(container_problem).or_else(|| no_suitable_gpu(spec, room));
    trouble.or_else(|| blocked_workload(status)).or_else(|| waiting_pod(status)).unwrap_or_else(|| {
        let (reason, message) = match status.running_pods {
            0 => (ShareReadyReason::NoPods, format!("a pod of this namespace joins with the label {SHARE_LABEL}")),
            _ => (ShareReadyReason::PodsRunning, "every pod has a working GPU".into()),
        };
        Verdict::yes(reason, status.blocked_workloads.first().map_or(message, describe))
    })
}

fn container_problem(container: &ContainerGpu) -> Option<Verdict> {
    let reason = match (container.is_healthy, container.entry.mps) {
        _ if container.plugin_is_gone => ShareReadyReason::PluginGone,
        (false, _) => ShareReadyReason::GpuUnhealthy,
        (true, Attachment::Outside) => ShareReadyReason::OutsideMps,
        (true, _) => ShareReadyReason::UnsafeComputeLimit,
    };
    Some(Verdict::no(reason, format!("pod {}: {}", container.entry.name, container.entry.problem.as_ref()?)))
}

/// Why no GPU could take a pod of the share, even if it were empty.
fn no_suitable_gpu(spec: &GpuShareSpec, room: &Room) -> Option<Verdict> {
    let (gib, models) = (spec.memory.gib(), &spec.gpu_models);
    let Some(largest) = room.largest else {
        return Some(match room.has_gpus {
            false => Verdict::no(
                ShareReadyReason::NoGpus,
                format!("no node offers GPUs to share: label one {ENABLED_LABEL}=true, or see `kubectl get gpunodes`"),
            ),
            true => Verdict::no(
                ShareReadyReason::NoSuchModel,
                format!("no GPU is of the models {models:?}: correct gpuModels from `kubectl get gpunodes`"),
            ),
        });
    };
    if largest.possible >= gib {
        return None;
    }
    let gpu = if models.is_empty() { "GPU".into() } else { format!("GPU that gpuModels {models:?} allows") };
    let (reason, cause, cure) = if largest.any < gib {
        let size = if largest.possible > 0 { largest.possible } else { largest.any };
        let cure = format!("lower memory to {size}Gi or less");
        (ShareReadyReason::TooLarge, format!("no {gpu} can give {gib} GiB"), cure)
    } else if largest.uncordoned < gib {
        let cause = format!("every {gpu} with {gib} GiB or more is cordoned");
        (ShareReadyReason::GpusCordoned, cause, "have an administrator run `kubectl gpushare uncordon`".into())
    } else {
        let cause = format!("every uncordoned {gpu} with {gib} GiB or more is reserved for another namespace");
        (ShareReadyReason::GpusReserved, cause, "have an administrator run `kubectl gpushare unreserve`".into())
    };
    let allow = room.excluded_model.as_ref().map(|model| format!("add {model:?} to gpuModels, or "));
    Some(Verdict::no(reason, format!("{cause}: {}{cure}", allow.unwrap_or_default())))
}

fn blocked_workload(status: &GpuShareStatus) -> Option<Verdict> {
    let first = status.blocked_workloads.first()?;
    let reason = match first.reason.parse().ok()? {
        WorkloadReason::PodsRefused => ShareReadyReason::PodsRefused,
        WorkloadReason::RolloutStuck => ShareReadyReason::RolloutStuck,
        WorkloadReason::QuotaExceeded => ShareReadyReason::QuotaExceeded,
        WorkloadReason::AwaitingRetry => return None,
    };
    Some(Verdict::no(reason, describe(first)))
}

fn describe(BlockedWorkload { kind, name, message, .. }: &BlockedWorkload) -> String {
    format!("{kind} {name}: {message}")
}

fn waiting_pod(status: &GpuShareStatus) -> Option<Verdict> {
    let WaitingPod { name, reason, message, .. } = status.waiting.first()?;
    let others = if status.waiting_pods > 1 { format!(" (one of {})", status.waiting_pods) } else { String::new() };
    let cause = if message.is_empty() { reason } else { message };
    Some(Verdict::no(ShareReadyReason::PodsWaiting, format!("pod {name}{others} is waiting: {cause}")))
}
