//! One node in the cluster state. Works out its [`NodeCapacity`] from its Node, its GpuNode and its pods.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use gpushare_api::{
    GpuNode,
    compute_limit::Chip,
    gpu_model,
    key::Key,
    names::{ENABLED_LABEL, MEMORY_RESOURCE, SIDECAR_RESOURCE},
    node::{Health, Mode},
    quantity::millis,
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::{
    gpu_capacity::{Assignment, GpuCapacity},
    node_capacity::{NodeCapacity, Resources},
    pod_info::{PodInfo, Stage},
};

/// What placement needs from a Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeAllocatable {
    enabled: bool,
    resources: Resources,
}

impl NodeAllocatable {
    pub fn of(node: &Node, whole_resource: &str) -> Self {
        let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let amount = |resource| (millis(allocatable, resource).unwrap_or(0) / 1000) as i64;
        let [gib, whole, sidecars] = [MEMORY_RESOURCE, whole_resource, SIDECAR_RESOURCE].map(amount);
        let enabled = node.labels().get(ENABLED_LABEL).is_some_and(|value| value == "true");
        Self { enabled, resources: Resources { gib, whole, sidecars } }
    }
}

/// What placement needs from a GpuNode. It leaves out memory use, which changes all the time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuInventory {
    open: bool,
    fixed_mode: Option<Mode>,
    gpus: Vec<ReportedGpu>,
    pub quarantined_templates: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct ReportedGpu {
    uuid: Arc<str>,
    index: u32,
    cordoned: bool,
    reserved_for: Option<Arc<str>>,
    nvlink_peers: Arc<[u32]>,
    model: Arc<str>,
    chip: Chip,
    shareable: u32,
    external: u32,
    healthy: bool,
    faults_repeat: bool,
    /// The most MPS contexts that the GPU can have.
    contexts: i64,
    allocations: Vec<ReportedAllocation>,
}

/// A container's part of a GPU, as the GpuNode reports it. `gib` is `None` for the whole GPU.
#[derive(Clone, Debug, PartialEq)]
struct ReportedAllocation {
    uid: String,
    gib: Option<u32>,
    processes: u32,
    under_former_resource: bool,
    blocked: bool,
}

impl GpuInventory {
    pub fn of(node: &GpuNode) -> Self {
        let Some(status) = &node.status else { return Self::default() };
        let mut models: HashMap<&str, Arc<str>> = HashMap::new();
        let gpus = status.gpus.iter().map(|gpu| {
            let allocations = gpu.tenants.iter().map(|t| ReportedAllocation {
                uid: t.pod_uid.clone(),
                gib: t.limit_gib,
                processes: t.processes,
                under_former_resource: t.former_resource.is_some(),
                blocked: t.blocked.is_some(),
            });
            let settings = node.spec.gpu(gpu.index);
            ReportedGpu {
                uuid: gpu.uuid.as_str().into(),
                index: gpu.index,
                cordoned: settings.is_closed(),
                reserved_for: settings.reserved_for.map(Arc::from),
                nvlink_peers: gpu.nvlink_peers.as_slice().into(),
                model: models.entry(&gpu.model).or_insert_with(|| gpu_model::normalize(&gpu.model).into()).clone(),
                chip: gpu.chip(),
                shareable: gpu.shareable_gib,
                external: gpu.external_gib,
                faults_repeat: gpu.faults_repeat,
                healthy: gpu.health == Health::Healthy,
                contexts: gpu.max_contexts.into(),
                allocations: allocations.collect(),
            }
        });
        Self {
            open: status.is_open(),
            fixed_mode: status.fixed_mode,
            gpus: gpus.collect(),
            quarantined_templates: status.gpus.iter().flat_map(|gpu| gpu.quarantined_templates.clone()).collect(),
        }
    }
}

#[derive(Debug, Default)]
pub struct NodeInfo {
    pub allocatable: NodeAllocatable,
    pub inventory: GpuInventory,
    /// The pods whose [`PodInfo::reserved_node`] is this node.
    pub pods: BTreeMap<Key, Arc<PodInfo>>,
    pub capacity: NodeCapacity,
    /// The pending pods for which capacity is reserved after a preemption, the highest priority first.
    pub nominated_pods: Vec<Arc<PodInfo>>,
    /// The cluster state's revision when this node last changed.
    pub revision: u64,
}

impl NodeInfo {
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty()
            && self.allocatable == NodeAllocatable::default()
            && self.inventory == GpuInventory::default()
    }

    pub fn chip(&self, uuid: &str) -> Option<Chip> {
        self.inventory.gpus.iter().find(|gpu| *gpu.uuid == *uuid).map(|gpu| gpu.chip)
    }

    /// Recomputes `capacity` and `nominated_pods`. A pod counts on the GPUs that the GpuNode reports for it, and until
    /// then on those of its plan.
    pub fn recompute(&mut self) {
        let (mut nominated_pods, placed): (Vec<_>, Vec<_>) =
            self.pods.values().cloned().partition(|pod| pod.stage == Stage::Pending);
        nominated_pods.sort_by_key(|pod| std::cmp::Reverse(pod.request.priority));
        let GpuInventory { open, fixed_mode, gpus, .. } = &self.inventory;
        let mut capacity = NodeCapacity {
            gpus: gpus.iter().map(empty_gpu).collect(),
            enabled: self.allocatable.enabled,
            open: *open,
            fixed_mode: *fixed_mode,
            has_unlocated_pod: false,
            left: self.allocatable.resources,
        };
        let mut allocations: HashMap<&str, Vec<(usize, &ReportedAllocation)>> = HashMap::new();
        for (index, gpu) in gpus.iter().enumerate() {
            gpu.allocations
                .iter()
                .for_each(|allocation| allocations.entry(&allocation.uid).or_default().push((index, allocation)));
        }
        for pod in &placed {
            // The kubelet names pods without their UIDs. So until it has admitted this pod, an allocation reported for
            // it may be that of a deleted pod of the same name.
            let is_known = pod.stage == Stage::Allocated || pod.plan.is_empty();
            let own = if is_known { allocations.remove(pod.uid.as_str()) } else { None };
            assign_pod(&mut capacity, pod, &own.unwrap_or_default());
        }
        for (index, allocation) in allocations.into_values().flatten() {
            capacity.gpus[index].unreleased_mode = if allocation.gib.is_some() { Mode::Shared } else { Mode::Whole };
        }
        (self.capacity, self.nominated_pods) = (capacity, nominated_pods);
    }

    /// The bind rule: whether the device plugin could tell this pod's plan from the others.
    ///
    /// The kubelet gives the plugin only an amount, and never says which pod it is for. So all containers of one size
    /// that the kubelet has yet to allocate must be planned for the same GPU, and only one pod at a time may be waiting
    /// for whole GPUs.
    pub fn may_bind(&self, pod: &PodInfo) -> bool {
        let mut pending = self.pods.values().filter(|other| matches!(other.stage, Stage::Sent | Stage::Unallocated));
        !pending.any(|other| {
            let same_size = other.request.sizes.iter().any(|size| pod.request.sizes.contains(size));
            let elsewhere = self.capacity.gpus.len() > 1 && other.plan.shared != pod.plan.shared;
            (same_size && elsewhere) || (other.request.whole > 0 && pod.request.whole > 0)
        })
    }
}

fn empty_gpu(gpu: &ReportedGpu) -> GpuCapacity {
    GpuCapacity {
        uuid: gpu.uuid.clone(),
        index: gpu.index,
        cordoned: gpu.cordoned,
        reserved_for: gpu.reserved_for.clone(),
        nvlink_peers: gpu.nvlink_peers.clone(),
        model: gpu.model.clone(),
        shareable: gpu.shareable,
        healthy: gpu.healthy,
        held_under_former_resource: gpu.allocations.iter().any(|allocation| allocation.under_former_resource),
        external: gpu.external,
        faults_repeat: gpu.faults_repeat,
        free: i64::from(gpu.shareable) - i64::from(gpu.external),
        contexts_left: gpu.contexts,
        ..GpuCapacity::default()
    }
}

/// Takes a pod's request out of the node's capacity. A share container counts as one MPS context even before it has
/// started a CUDA process.
fn assign_pod(capacity: &mut NodeCapacity, pod: &Arc<PodInfo>, allocations: &[(usize, &ReportedAllocation)]) {
    let request = &pod.request;
    capacity.left.add(-1, request);
    let (mut gib, mut containers, mut whole) = (request.gib, request.contexts, request.whole);
    let mut assignments: Vec<(usize, Option<u32>, u32)> = Vec::new();
    for (index, allocation) in allocations {
        assignments.push((*index, allocation.gib, allocation.processes.max(1)));
        // The Node's allocatable leaves out such a GPU already.
        capacity.left.whole += i64::from(allocation.under_former_resource);
        match allocation.gib {
            Some(held) => (gib, containers) = (gib.saturating_sub(held), containers.saturating_sub(1)),
            None => whole = whole.saturating_sub(1),
        }
    }
    let find = |uuid: &String| capacity.gpus.iter().position(|gpu| *gpu.uuid == **uuid);
    let only = (capacity.gpus.len() == 1).then_some(0);
    if let Some(index) = pod.plan.shared.as_ref().and_then(find).or(only).filter(|_| gib > 0) {
        assignments.push((index, Some(std::mem::take(&mut gib)), containers));
    }
    for index in pod.plan.whole.iter().filter_map(find).chain(only) {
        if whole > 0 && !assignments.iter().any(|assignment| assignment.0 == index) {
            assignments.push((index, None, 0));
            whole -= 1;
        }
    }
    // If a planned GPU has vanished from the node, its pod takes nothing from the other GPUs.
    capacity.has_unlocated_pod |= (gib > 0 || whole > 0) && pod.plan.is_empty();
    for (index, gib, contexts) in assignments {
        let blocked = allocations.iter().any(|(on, allocation)| *on == index && allocation.blocked);
        capacity.gpus[index].add(Assignment { pod: pod.clone(), gib, contexts, blocked });
    }
}
