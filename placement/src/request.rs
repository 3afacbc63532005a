//! What a pod needs of a node's GPUs, read from its resources and from the share that it was admitted to.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use gpushare_api::{
    gpu_model,
    isolation::Neighbour,
    names::{MEMORY_RESOURCE, SIDECAR_RESOURCE, WHOLE_RESOURCE},
    pod,
    record::Record,
    share::{Isolation, Placement},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct GpuRequest {
    pub namespace: String,
    /// As `namespace/name`.
    pub share: Option<Arc<str>>,
    /// One of 64 bits, chosen by a hash of `share`: a cheap first test of whether two pods are of one share.
    pub share_bit: u64,
    /// The GiB of each share container. They all go on one GPU.
    pub sizes: Vec<u32>,
    /// The sum of `sizes`, less what a container takes over from an init container.
    pub gib: u32,
    /// The most share containers that run at once.
    pub contexts: u32,
    /// The number of whole GPUs.
    pub whole: u32,
    /// The parts of `whole` that must each be of one model, in the order in which the kubelet allocates them.
    pub whole_sets: Vec<u32>,
    pub sidecars: u32,
    pub spread: bool,
    pub same_gpu: bool,
    pub isolation: Isolation,
    /// The models that the pod accepts, normalized by [`gpu_model`].
    pub models: Vec<String>,
    pub priority: i32,
    pub preempts: bool,
}

impl GpuRequest {
    pub fn of(pod: &Pod, whole_resource: &str) -> Self {
        let namespace = pod.namespace().unwrap_or_default();
        let sizes: Vec<_> = pod::requests(pod, MEMORY_RESOURCE).map(|(_, gib)| gib).collect();
        let share = Record::of(pod).and_then(|record| record.share).filter(|_| !sizes.is_empty());
        let settings = share.as_ref().map(|share| &share.spec);
        let placement = settings.and_then(|settings| settings.placement);
        let spec = pod.spec.as_ref();
        let name: Option<Arc<str>> = share.as_ref().map(|share| format!("{namespace}/{}", share.name).into());
        Self {
            share_bit: 1 << (BuildHasherDefault::<DefaultHasher>::default().hash_one(&name) % 64),
            share: name,
            namespace,
            gib: peak(pod, MEMORY_RESOURCE),
            sizes,
            contexts: pod::peak(pod, |container| pod::amount(container, MEMORY_RESOURCE).min(1)),
            whole: whole_resources(pod, whole_resource).fold(0, |sum, name| sum.saturating_add(peak(pod, name))),
            whole_sets: whole_sets(pod, whole_resource),
            sidecars: peak(pod, SIDECAR_RESOURCE),
            spread: placement == Some(Placement::Spread),
            same_gpu: placement == Some(Placement::SameGpu),
            isolation: settings.and_then(|settings| settings.isolation).unwrap_or_default(),
            models: pod::gpu_models(pod, settings),
            priority: spec.and_then(|spec| spec.priority).unwrap_or(0),
            preempts: spec.is_none_or(|spec| spec.preemption_policy.as_deref() != Some("Never")),
        }
    }

    pub fn is_isolated(&self) -> bool {
        self.isolation != Isolation::None
    }

    pub fn as_neighbour(&self) -> Neighbour<'_> {
        Neighbour { namespace: &self.namespace, share: self.share.as_deref(), isolation: self.isolation }
    }

    /// `model` is normalized by [`gpu_model`].
    pub fn accepts(&self, model: &str) -> bool {
        gpu_model::matches(&self.models, model)
    }
}

/// The resource names under which the pod may have whole GPUs. A pod that was bound before the chart's
/// `wholeGpuResource` was changed still has the default name.
pub(crate) fn whole_resources<'a>(pod: &Pod, configured: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let bound = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()).is_some_and(|node| !node.is_empty());
    std::iter::once(configured).chain((bound && configured != WHOLE_RESOURCE).then_some(WHOLE_RESOURCE))
}

fn peak(pod: &Pod, resource: &str) -> u32 {
    pod::peak(pod, |container| pod::amount(container, resource))
}

/// The kubelet passes an init container's GPUs on to later containers in any order. So if one of them needs several, all
/// must be of one model.
fn whole_sets(pod: &Pod, resource: &str) -> Vec<u32> {
    let counts: Vec<_> = pod::requests(pod, resource).map(|(_, count)| count).collect();
    match peak(pod, resource) {
        all if u64::from(all) == counts.iter().copied().map(u64::from).sum::<u64>() => counts,
        all if counts.iter().all(|count| *count == 1) => vec![1; all as usize],
        all => vec![all],
    }
}
