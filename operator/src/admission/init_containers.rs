//! Checks the plain init containers that get a GPU. The kubelet passes their devices on to the containers after them.

use gpushare_api::{names::MEMORY_RESOURCE, pod};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{gpu_containers::PodContainer, patch::PatchBuilder, refusal::Refusal, settings::Settings};

/// Refuses an init container whose amount is not that of the next share container. That one would get only a part of
/// its devices, or some of them. A GpuShare gives all of its containers the same amount.
pub fn check_amounts(containers: &[PodContainer]) -> Result<(), Refusal> {
    let sharing: Vec<_> = containers.iter().filter(|container| container.shares_a_gpu).collect();
    let gib = |container: &PodContainer| pod::amount(container.spec, MEMORY_RESOURCE);
    match sharing.windows(2).find(|pair| pair[0].is_plain_init() && gib(pair[0]) != gib(pair[1])) {
        Some(pair) => {
            Err(Refusal::InitAmountDiffers { init: pair[0].spec.name.clone(), next: pair[1].spec.name.clone() })
        }
        None => Ok(()),
    }
}

/// A restarting kubelet checks the devices of finished init containers again, and fails their pod if the device plugin
/// has not registered yet.
pub fn warn_without_controller(pod: &Pod, containers: &[PodContainer], settings: &Settings, patch: &mut PatchBuilder) {
    let has_gpu = |init: &&PodContainer| init.shares_a_gpu || pod::amount(init.spec, &settings.whole_gpu_resource) > 0;
    let Some(init) = containers.iter().filter(|container| container.is_plain_init()).find(has_gpu) else { return };
    if !pod.owner_references().iter().any(|owner| owner.controller == Some(true)) {
        patch.warn(format!(
            "the init container {:?} uses the GPU, so a restart of the kubelet can fail this pod for good, and no \
             controller would replace it: run it from a Deployment, StatefulSet or Job",
            init.spec.name
        ));
    }
}
