//! What the share controller keeps of a GpuNode: each share container's GPU, and what each GPU could give.

use std::collections::HashMap;

use gpushare_api::{
    compute_limit::Safety,
    node::{Attachment, Gpu, GpuNodeStatus, Health, Mode, Tenant},
    pod,
    share_status::RunningPod,
};

use super::room::GpuOffer;
use crate::watch::Key;

const PLUGIN_GONE: &str = "its node's device plugin has gone, so the health of its GPU is unknown";

/// One container's part of a GPU, as the GpuNode reports it.
#[derive(Debug, PartialEq)]
pub struct ContainerGpu {
    pub pod_uid: String,
    pub gpu_index: u32,
    pub is_healthy: bool,
    pub plugin_is_gone: bool,
    /// Why it may not start.
    pub blocked: Option<String>,
    pub entry: RunningPod,
}

#[derive(Debug, Default)]
pub struct NodeGpus {
    pub containers: HashMap<Key, Vec<ContainerGpu>>,
    pub offers: Vec<GpuOffer>,
}

impl NodeGpus {
    pub fn of(name: &str, status: &GpuNodeStatus) -> Self {
        let (mut node, plugin_is_gone) = (Self::default(), status.plugin_is_gone());
        for gpu in &status.gpus {
            if status.fixed_mode != Some(Mode::Whole) {
                node.offers.push(GpuOffer::of(status, gpu));
            }
            for tenant in &gpu.tenants {
                let Some(mut entry) = RunningPod::of(name, gpu, tenant) else { continue };
                entry.problem = plugin_is_gone.then(|| PLUGIN_GONE.into()).or_else(|| problem(gpu, tenant));
                let (pod_uid, is_healthy) = (tenant.pod_uid.clone(), gpu.health == Health::Healthy);
                let containers = node.containers.entry(Key::new(&tenant.namespace, &tenant.pod)).or_default();
                containers.reserve_exact(1);
                let (gpu_index, blocked) = (gpu.index, tenant.blocked.as_deref().map(pod::printable));
                containers.push(ContainerGpu { pod_uid, gpu_index, is_healthy, plugin_is_gone, blocked, entry });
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
