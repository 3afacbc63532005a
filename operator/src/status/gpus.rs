//! What status keeps of the GpuNodes: who holds what, and the most that one GPU could give.

use std::collections::{BTreeMap, HashMap};

use gpushare_api::{
    GpuShareSpec,
    compute_limit::Safety,
    node::{Attachment, Gpu, GpuNodeStatus, Health, Mode, Tenant},
    share_status::RunningPod,
};

use crate::{placement::claim::words, watch::Key};

/// One container's part of a GPU, as the kubelet gave it.
#[derive(Debug, PartialEq)]
pub struct Holding {
    pub pod_uid: String,
    pub gpu_index: u32,
    pub is_healthy: bool,
    pub entry: RunningPod,
}

/// The most GiB on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Largest {
    pub free: u32,
    pub possible: u32,
}

impl Largest {
    fn or(self, other: Self) -> Self {
        Self { free: self.free.max(other.free), possible: self.possible.max(other.possible) }
    }
}

/// By model, as [`words`] gives it.
#[derive(Debug, Default, PartialEq)]
pub struct Offers(BTreeMap<String, Largest>);

impl Offers {
    pub fn of_all<'a>(nodes: impl Iterator<Item = &'a NodeGpus>) -> Self {
        let mut offers = Self::default();
        nodes.flat_map(|node| &node.offers.0).for_each(|(model, largest)| offers.add(model, *largest));
        offers
    }

    /// None if no GPU is of a model that the share allows.
    pub fn to(&self, share: &GpuShareSpec) -> Option<Largest> {
        let wanted: Vec<_> = share.gpu_models.iter().map(|model| words(model)).collect();
        let allowed = |model: &str| wanted.is_empty() || wanted.iter().any(|wanted| model.contains(wanted));
        self.0.iter().filter(|(model, _)| allowed(model)).map(|(_, largest)| *largest).reduce(Largest::or)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, model: &str, largest: Largest) {
        let known = self.0.entry(model.into()).or_default();
        *known = known.or(largest);
    }
}

#[derive(Debug, Default)]
pub struct NodeGpus {
    pub holdings: HashMap<Key, Vec<Holding>>,
    pub offers: Offers,
}

impl NodeGpus {
    pub fn of(name: &str, status: &GpuNodeStatus) -> Self {
        let mut node = Self::default();
        for gpu in &status.gpus {
            if status.fixed_mode != Some(Mode::Whole) {
                let has_room =
                    gpu.health == Health::Healthy && gpu.mode != Mode::Whole && gpu.contexts < gpu.max_contexts;
                let free = if has_room && status.is_open() { gpu.free_gib } else { 0 };
                node.offers.add(&words(&gpu.model), Largest { free, possible: gpu.shareable_gib });
            }
            for tenant in &gpu.tenants {
                let Some(limit_gib) = tenant.limit_gib else { continue };
                let entry = RunningPod {
                    name: tenant.pod.clone(),
                    container: tenant.container.clone(),
                    node: name.into(),
                    gpu: gpu.uuid.clone(),
                    model: gpu.model.clone(),
                    limit_gib,
                    compute_limit_percent: tenant.compute_limit_percent,
                    compute_limit_safety: tenant.compute_limit_safety,
                    compute_limit_message: tenant.compute_limit_message.clone(),
                    used_mib: tenant.used_mib,
                    peak_mib: tenant.peak_mib,
                    mps: tenant.mps,
                    outdated: false,
                    problem: problem(gpu, tenant),
                };
                let (pod_uid, is_healthy) = (tenant.pod_uid.clone(), gpu.health == Health::Healthy);
                let holdings = node.holdings.entry(Key::new(&tenant.namespace, &tenant.pod)).or_default();
                holdings.reserve_exact(1);
                holdings.push(Holding { pod_uid, gpu_index: gpu.index, is_healthy, entry });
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
