//! Connects one GPU's monitor to Kubernetes. It gives the monitor the kubelet's allocations, stores the monitor's
//! status in the plugin's state, and turns its events into Kubernetes events.

use std::sync::Arc;

use gpushare_node::{
    allocation::{Allocation, AllocationId},
    gpu::GpuInfo,
    monitor::{Frontend, GpuEvent, GpuStatus},
};

use crate::{
    report::{event_text::describe, events::EventSender},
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
            GpuEvent::ProcessOutsideMps { container }
            | GpuEvent::ProcessesKilled { container, .. }
            | GpuEvent::TooManyContexts { container, .. }
            | GpuEvent::NewerLibcuda { container, .. }
            | GpuEvent::CannotBurst { container }
            | GpuEvent::WorkUnconfined { container }
            | GpuEvent::MountsDeleted { container }
            | GpuEvent::Rejoining { container } => {
                find(container).into_iter().for_each(|allocation| self.events.warn_pod(allocation, &text));
            }
            // These follow a `ProcessesKilled` within seconds, and must not be lost to the rate limit.
            GpuEvent::ContainerKilled { container, .. } | GpuEvent::ContainerStopped { container, .. } => {
                find(container).into_iter().for_each(|allocation| self.events.warn_pod_now(allocation, &text));
            }
            GpuEvent::MemoryTaken { victims: containers, .. } | GpuEvent::FaultApart { affected: containers, .. } => {
                containers.iter().filter_map(find).for_each(|allocation| self.events.warn_pod(allocation, &text));
            }
            GpuEvent::Fault { affected: containers, .. }
            | GpuEvent::FaultsRepeated { suspects: containers, .. }
            | GpuEvent::Quarantined { containers, .. } => {
                self.events.warn_node_and_pods(&Vec::from_iter(containers.iter().filter_map(find)), &text);
            }
            GpuEvent::Failed { .. } => self.events.warn_node_and_pods(&Vec::from_iter(&self.allocations), &text),
            GpuEvent::Recovered => self.events.inform_node(&text),
        }
    }
}
