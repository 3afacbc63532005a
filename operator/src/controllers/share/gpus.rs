//! What the share controller keeps of a GpuNode: each share container's GPU, and the most memory that one GPU could
//! give.

use std::collections::{BTreeMap, HashMap};

use gpushare_api::{
    GpuShareSpec,
    compute_limit::Safety,
    gpu_model,
    node::{Attachment, Gpu, GpuNodeStatus, Health, Mode, Tenant},
    share_status::RunningPod,
};

use crate::watch::Key;

const PLUGIN_GONE: &str = "its node's device plugin has gone, so the health of its GPU is unknown";

/// One container's part of a GPU, as the GpuNode reports it.
#[derive(Debug, PartialEq)]
pub struct ContainerGpu {
    pub pod_uid: String,
    pub gpu_index: u32,
    pub is_healthy: bool,
    pub plugin_is_gone: bool,
    pub entry: RunningPod,
}

/// The most GiB that is free on one GPU, and the most that one could give if it were empty.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LargestGib {
    pub free: u32,
    pub possible: u32,
}

impl LargestGib {
    fn or(self, other: Self) -> Self {
        Self { free: self.free.max(other.free), possible: self.possible.max(other.possible) }
    }
}

/// The keys are model names, normalized by [`gpu_model`].
#[derive(Debug, Default, PartialEq)]
pub struct MemoryByModel(BTreeMap<String, LargestGib>);

impl MemoryByModel {
    pub fn of_all<'a>(nodes: impl Iterator<Item = &'a NodeGpus>) -> Self {
        let mut memory = Self::default();
        nodes.flat_map(|node| &node.memory.0).for_each(|(model, largest)| memory.add(model, *largest));
        memory
    }

    /// `None` if no GPU is of a model that the share allows.
    pub fn for_share(&self, share: &GpuShareSpec) -> Option<LargestGib> {
        let wanted: Vec<_> = share.gpu_models.iter().map(|model| gpu_model::normalize(model)).collect();
        let allowed = self.0.iter().filter(|(model, _)| gpu_model::matches(&wanted, model));
        allowed.map(|(_, largest)| *largest).reduce(LargestGib::or)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, model: &str, largest: LargestGib) {
        let known = self.0.entry(model.into()).or_default();
        *known = known.or(largest);
    }
}

#[derive(Debug, Default)]
pub struct NodeGpus {
    pub containers: HashMap<Key, Vec<ContainerGpu>>,
    pub memory: MemoryByModel,
}

impl NodeGpus {
    pub fn of(name: &str, status: &GpuNodeStatus) -> Self {
        let (mut node, plugin_is_gone) = (Self::default(), status.plugin_is_gone());
        for gpu in &status.gpus {
            if status.fixed_mode != Some(Mode::Whole) {
                let has_room =
                    gpu.health == Health::Healthy && gpu.mode != Mode::Whole && gpu.contexts < gpu.max_contexts;
                let free = if has_room && status.is_open() { gpu.free_gib } else { 0 };
                node.memory.add(&gpu_model::normalize(&gpu.model), LargestGib { free, possible: gpu.shareable_gib });
            }
            for tenant in &gpu.tenants {
                let Some(mut entry) = RunningPod::of(name, gpu, tenant) else { continue };
                entry.problem = plugin_is_gone.then(|| PLUGIN_GONE.into()).or_else(|| problem(gpu, tenant));
                let (pod_uid, is_healthy) = (tenant.pod_uid.clone(), gpu.health == Health::Healthy);
                let containers = node.containers.entry(Key::new(&tenant.namespace, &tenant.pod)).or_default();
                containers.reserve_exact(1);
                containers.push(ContainerGpu { pod_uid, gpu_index: gpu.index, is_healthy, plugin_is_gone, entry });
            }
        }
        node
    }
}

fn problem(gpu: &Gpu, tenant: &Tenant) -> Option<String> {
    if gpu.health != Health::Healthy {
        let cause = gpu.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
        return Some(format!("its GPU is {:?}{cause}", gpu.health));
    }
    let outside = "a CUDA process runs outside MPS, where it only takes turns on the GPU: \
                   leave CUDA_MPS_PIPE_DIRECTORY in its environment as gpushare sets it";
    if tenant.mps == Attachment::Outside {
        return Some(outside.into());
    }
    tenant.compute_limit_message.clone().filter(|_| tenant.compute_limit_safety == Some(Safety::Unsafe))
}
