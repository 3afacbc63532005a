//! Connects one GPU's monitor to Kubernetes. It gives the monitor the kubelet's allocations, stores the monitor's
//! status in the plugin's state, and turns its events into Kubernetes events.

use std::sync::Arc;

use gpushare_api::reason::EventReason;
use gpushare_node::{
    allocation::{Allocation, AllocationId},
    gpu::GpuInfo,
    monitor::{Frontend, GpuEvent, GpuStatus},
};

use crate::{
    report::events::{EventSender, EventText},
    state::{ContainerAllocation, Plugin},
};

pub struct KubernetesFrontend {
    plugin: Arc<Plugin>,
    uuid: String,
    events: EventSender,
    /// As the monitor last read them, so that an event still finds a pod that was deleted during the poll.
    allocations: Vec<ContainerAllocation>,
}

impl KubernetesFrontend {
    pub fn new(plugin: Arc<Plugin>, uuid: String) -> Self {
        Self { events: EventSender::new(plugin.clone()), plugin, uuid, allocations: Vec::new() }
    }
}

impl Frontend for KubernetesFrontend {
    fn allocations(&mut self) -> Vec<Allocation> {
        self.allocations = self.plugin.state.borrow().allocations_on(&self.uuid).cloned().collect();
        self.allocations.iter().map(ContainerAllocation::for_monitor).collect()
    }

    fn is_managed_elsewhere(&self) -> bool {
        self.plugin.state.borrow().other_plugin.is_some()
    }

    fn is_active(&self, pod_uid: &str) -> bool {
        self.plugin.is_active(pod_uid)
    }

    fn publish(&mut self, status: &GpuStatus) {
        self.plugin.update(|state| state.gpus.entry(status.info.index).or_default(), status.clone());
    }

    fn record(&mut self, gpu: &GpuInfo, event: GpuEvent) {
        let text = describe(gpu, &event);
        let find = |id: &AllocationId| self.allocations.iter().find(|allocation| allocation.id() == *id);
        match &event {
            GpuEvent::ProcessOutsideMps { container } | GpuEvent::ProcessesKilled { container, .. } => {
                find(container).into_iter().for_each(|allocation| self.events.warn_pod(allocation, &text));
            }
            // This follows a `ProcessesKilled` within seconds, and must not be lost to the rate limit.
            GpuEvent::ContainerKilled { container, .. } => {
                find(container).into_iter().for_each(|allocation| self.events.warn_pod_now(allocation, &text));
            }
            GpuEvent::Fault { affected, .. } => {
                self.events.warn_node_and_pods(&Vec::from_iter(affected.iter().filter_map(find)), &text);
            }
            GpuEvent::Failed { .. } => self.events.warn_node_and_pods(&Vec::from_iter(&self.allocations), &text),
            GpuEvent::Recovered => self.events.inform_node(&text),
        }
    }
}

fn describe(gpu: &GpuInfo, event: &GpuEvent) -> EventText {
    let gpu = gpu.title();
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
