//! The reason and message of each event that a GPU's monitor reports.

use gpushare_api::{gpu::MAX_CONTEXTS, names::DRAIN_FLAGS, reason::EventReason};
use gpushare_node::{allocation::AllocationId, gpu::GpuInfo, monitor::GpuEvent};

use super::events::EventText;

pub fn describe(gpu: &GpuInfo, event: &GpuEvent) -> EventText {
    let (gpu, driver) = (gpu.title(), &gpu.driver_version);
    let over_limit = |id: &AllocationId, used_mib, limit_mib| {
        format!("Container {} used {used_mib} MiB of GPU memory, over its limit of {limit_mib} MiB", id.container)
    };
    match event {
        GpuEvent::ProcessOutsideMps { container } => EventText::new(
            EventReason::GpuProcessOutsideMps,
            "CheckProcesses",
            format!(
                "A process of container {} runs on {gpu} outside MPS: it takes turns with its neighbours and has no \
                 compute cap. Unless MPS was down when it started, its CUDA_MPS_PIPE_DIRECTORY is not as gpushare set \
                 it: leave that alone, and restart the process.",
                container.container,
            ),
        ),
        GpuEvent::ProcessesKilled { container, used_mib, limit_mib, killed, processes } => EventText::new(
            EventReason::GpuMemoryExceeded,
            "KillProcesses",
            format!(
                "{}, so gpushare ended {killed} of its {processes} CUDA processes. Raise the GpuShare's memory, or \
                 divide it with memoryPerProcess.",
                over_limit(container, used_mib, limit_mib),
            ),
        )
        .folded_by(&container.container),
        GpuEvent::ContainerKilled { container, used_mib, limit_mib } => EventText::new(
            EventReason::GpuMemoryExceeded,
            "KillContainer",
            format!(
                "{}, so gpushare killed it. The memory was that of dead CUDA processes whose forked children lived on: \
                 stop those with their parents.",
                over_limit(container, used_mib, limit_mib),
            ),
        )
        .folded_by(&container.container),
        GpuEvent::ContainerStopped { container, used_mib, limit_mib } => EventText::new(
            EventReason::GpuMemoryExceeded,
            "StopContainer",
            format!(
                "{}. It has done so again and again, which takes memory from its neighbours, so gpushare stopped it. \
                 Raise the GpuShare's memory, run fewer processes, or divide the share with memoryPerProcess.",
                over_limit(container, used_mib, limit_mib),
            ),
        )
        .folded_by(&container.container),
        GpuEvent::MemoryTaken { external_mib: None, .. } => EventText::new(
            EventReason::GpuMemoryTaken,
            "KillProcesses",
            format!(
                "Another container on {gpu} went over its share, so an allocation within this pod's share may have \
                 failed. gpushare has killed its processes, and stops it if it goes on."
            ),
        ),
        GpuEvent::MemoryTaken { external_mib: Some(mib), .. } => EventText::new(
            EventReason::GpuMemoryTaken,
            "CheckMemory",
            format!(
                "Processes that have no share use about {mib} MiB of {gpu}, so an allocation within this pod's share \
                 may fail. Have them stopped (`nvidia-smi` on the node lists them), or delete the pod to move it."
            ),
        )
        .folded_by(&gpu),
        GpuEvent::TooManyContexts { container, contexts } => EventText::new(
            EventReason::GpuContextsExceeded,
            "KillProcesses",
            format!(
                "Container {} had {contexts} of the {MAX_CONTEXTS} MPS contexts of {gpu}. gpushare killed its newest \
                 CUDA processes, so that every other container there can have one. Run fewer CUDA processes, or use \
                 threads.",
                container.container,
            ),
        )
        .folded_by(&container.container),
        GpuEvent::NewerLibcuda { container, version, killed } => EventText::new(
            EventReason::GpuLibcudaTooNew,
            if *killed { "KillProcesses" } else { "CheckProcesses" },
            format!(
                "A process of container {} has libcuda {version} from its image, which is newer than the node's driver \
                 {driver} and cannot use MPS. {} Use an image for the node's CUDA version, delete the image's folder \
                 /usr/local/cuda/compat, or upgrade the driver.",
                container.container,
                if *killed {
                    "It hung the start of every CUDA process on its GPU, so gpushare killed it."
                } else {
                    "It runs without MPS: it takes turns with its neighbours, and is killed if it goes over its share."
                },
            ),
        ),
        GpuEvent::CannotBurst { container } => EventText::new(
            EventReason::ComputeBurstUnavailable,
            "CheckProcesses",
            format!(
                "A process of container {} cannot burst, and has a plain compute cap instead. It needs an image with \
                 glibc 2.35 or later, CUDA_INJECTION64_PATH as gpushare sets it, and a driver whose functions gpushare \
                 knows (this is {driver}).",
                container.container,
            ),
        ),
        GpuEvent::WorkUnconfined { container } => EventText::new(
            EventReason::ComputeLimitExceeded,
            "CheckProcesses",
            format!(
                "Container {} launched work that could not be kept to its compute limit while a neighbour was busy, such \
                 as a cooperative kernel. gpushare_container_unconfined_launches_total counts these. If they slow its \
                 neighbours on {gpu}, remove computeBurst from its share.",
                container.container,
            ),
        ),
        GpuEvent::MountsDeleted { container } => EventText::new(
            EventReason::GpuMountsDeleted,
            "KillContainer",
            format!(
                "gpushare's folder on the node was emptied, so container {} could not reach MPS. It was killed, to \
                 restart as its pod's policy says.",
                container.container,
            ),
        ),
        GpuEvent::FaultApart { cause, .. } => EventText::new(
            EventReason::GpuFault,
            "KillContainer",
            format!(
                "On {gpu} {cause}, while this pod was kept apart from the others. Its container is killed, to restart \
                 as its policy says."
            ),
        ),
        GpuEvent::FaultsRepeated { separated, .. } => EventText::new(
            EventReason::GpuFaultsRepeated,
            "FindCause",
            format!(
                "{gpu} has faulted again, and the cause is not known. New pods prefer other GPUs. {}",
                if *separated {
                    "Its pods restart on MPS servers of their own, and take turns until the next fault shows the cause."
                        .into()
                } else {
                    format!(
                        "Its pods or its keeper are of release 0.1, and cannot be kept apart: to replace them, run \
                         `kubectl drain {DRAIN_FLAGS}` on the node."
                    )
                },
            ),
        ),
        GpuEvent::Quarantined { is_replacement, .. } => EventText::new(
            EventReason::GpuQuarantined,
            "Quarantine",
            format!(
                "{} It stays on an MPS server of its own on {gpu}, where its faults reach no other pod. Look for an \
                 illegal memory access with compute-sanitizer. A pod from a changed template starts afresh.",
                if *is_replacement {
                    "A pod has the template of one that was shown to fault a GPU."
                } else {
                    "A pod caused a fatal GPU error while it was alone on its MPS server."
                },
            ),
        ),
        GpuEvent::Rejoining { .. } => EventText::new(
            EventReason::GpuRejoining,
            "KillContainer",
            format!("This pod is no longer a suspect for the faults of {gpu}. It restarts on the shared MPS server."),
        ),
        GpuEvent::Fault { cause, .. } => EventText::new(
            EventReason::GpuFault,
            "KillContainers",
            format!(
                "On {gpu} {cause}, which breaks every CUDA process on it. Their containers are killed, to restart as \
                 their pods' policy says."
            ),
        ),
        GpuEvent::Failed { reason } => {
            EventText::new(EventReason::GpuFailed, "CheckHealth", format!("{gpu} is out of service: {reason}."))
        }
        GpuEvent::Recovered => {
            EventText::new(EventReason::GpuRecovered, "CheckHealth", format!("{gpu} is in service again."))
        }
    }
}
