//! What a pod needs of a node's GPUs, and the little else that placement keeps of it.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use gpushare_api::{
    names::{COMPUTE_LIMIT_ANNOTATION, MEMORY_RESOURCE, NOMINATED_NODE_ANNOTATION, SIDECAR_RESOURCE, WHOLE_RESOURCE},
    pod,
    record::Record,
    share::{Isolation, Placement},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::watch::Key;

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Claim {
    pub namespace: String,
    /// As `namespace/name`.
    pub share: Option<Arc<str>>,
    /// One bit, the same for all pods of the share.
    pub share_bit: u64,
    /// The GiB of each share container. They all go on one GPU.
    pub sizes: Vec<u32>,
    /// The sum of `sizes`.
    pub gib: u32,
    /// The number of whole GPUs.
    pub whole: u32,
    pub sidecars: u32,
    pub spread: bool,
    pub same_gpu: bool,
    pub isolated: bool,
    /// Each as [`words`] gives it.
    pub models: Vec<String>,
    pub priority: i32,
    pub preempts: bool,
}

impl Claim {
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
            gib: sizes.iter().fold(0, |sum, gib| sum.saturating_add(*gib)),
            sizes,
            whole: whole_resources(pod, whole_resource).fold(0, |sum, name| sum.saturating_add(peak(pod, name))),
            sidecars: peak(pod, SIDECAR_RESOURCE),
            spread: placement == Some(Placement::Spread),
            same_gpu: placement == Some(Placement::SameGpu),
            isolated: settings.is_some_and(|settings| settings.isolation == Some(Isolation::PerShare)),
            models: settings.iter().flat_map(|settings| &settings.gpu_models).map(|model| words(model)).collect(),
            priority: spec.and_then(|spec| spec.priority).unwrap_or(0),
            preempts: spec.is_none_or(|spec| spec.preemption_policy.as_deref() != Some("Never")),
        }
    }

    /// `model` is as [`words`] gives it.
    pub fn accepts(&self, model: &str) -> bool {
        self.models.is_empty() || self.models.iter().any(|wanted| model.contains(wanted))
    }
}

/// A model's name in upper case with one space around each word, so that a substring is a run of whole words.
pub fn words(model: &str) -> String {
    let words = model.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.fold(" ".into(), |text, word| text + &word.to_uppercase() + " ")
}

/// The names under which the pod has whole GPUs. One that was bound before they were renamed keeps its own.
fn whole_resources<'a>(pod: &Pod, configured: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let bound = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()).is_some_and(|node| !node.is_empty());
    std::iter::once(configured).chain((bound && configured != WHOLE_RESOURCE).then_some(WHOLE_RESOURCE))
}

/// The most that the pod holds at once: a plain init container hands its devices on to those that follow.
fn peak(pod: &Pod, resource: &str) -> u32 {
    let inits = pod.spec.as_ref().and_then(|spec| spec.init_containers.as_ref()).map_or(0, Vec::len);
    let (mut lasting, mut most) = (0u32, 0);
    for (index, container) in pod::containers(pod).enumerate() {
        let now = lasting.saturating_add(pod::amount(container, resource));
        most = most.max(now);
        if index >= inits || container.restart_policy.as_deref() == Some("Always") {
            lasting = now;
        }
    }
    most
}

/// How far a pod has come towards its GPUs.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Waiting,
    /// Room is kept for it while its bind waits.
    Reserved,
    /// Its binding is on the way to the API server, or back through the watch.
    Sent,
    /// Bound, but the kubelet may still have to choose its devices.
    Unallocated,
    Allocated,
}

/// A pod that names one of our resources. The scheduler leaves its bind to us even if the amount is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    pub key: Key,
    pub uid: String,
    pub claim: Claim,
    pub stage: Stage,
    /// Its node, from [`Stage::Reserved`] on.
    pub node: Option<String>,
    /// The UUIDs of its GPUs, that of its shares first.
    pub plan: Vec<String>,
    /// Until it is bound: the compute limit that its share asks for, if the one in force depends on the GPU.
    pub requested_compute_limit: Option<u32>,
    /// The node on which pods are ending for it.
    pub nominated: Option<String>,
    /// It did not take the room that was made for it, which is therefore no longer kept.
    pub lapsed: bool,
    pub leaving: bool,
    /// For disruption budgets.
    pub labels: BTreeMap<String, String>,
    /// The resource version until it is bound, then 0, so that a running pod's changes cost nothing.
    pub version: u64,
}

impl Guest {
    pub fn of(pod: &Pod, whole_resource: &str) -> Option<Self> {
        let mut limits = pod::containers(pod).filter_map(|container| container.resources.as_ref()?.limits.as_ref());
        let ours = || whole_resources(pod, whole_resource).chain([MEMORY_RESOURCE, SIDECAR_RESOURCE]);
        if pod::has_ended(pod) || !limits.any(|limits| ours().any(|resource| limits.contains_key(resource))) {
            return None;
        }
        let guest = Self {
            key: Key::of(&pod.metadata),
            uid: pod.uid().unwrap_or_default(),
            claim: Claim::of(pod, whole_resource),
            leaving: pod.metadata.deletion_timestamp.is_some(),
            labels: pod.labels().clone(),
            ..Self::default()
        };
        let by_scheduler = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_ref());
        Some(match pod.spec.as_ref()?.node_name.clone().filter(|node| !node.is_empty()) {
            Some(node) => Self {
                stage: if pod::is_unallocated(pod) { Stage::Unallocated } else { Stage::Allocated },
                node: Some(node),
                plan: pod::planned_gpus(pod).map(String::from).collect(),
                ..guest
            },
            None => Self {
                nominated: by_scheduler.or(pod.annotations().get(NOMINATED_NODE_ANNOTATION)).cloned(),
                requested_compute_limit: requested_compute_limit(pod),
                version: version(pod),
                ..guest
            },
        })
    }

    /// The planned GPU of its shares.
    pub fn shared_gpu(&self) -> Option<&String> {
        self.plan.first().filter(|_| self.claim.gib > 0)
    }

    /// The planned whole GPUs.
    pub fn whole_gpus(&self) -> impl Iterator<Item = &String> {
        self.plan.iter().skip(usize::from(self.claim.gib > 0))
    }

    /// The node on which it holds room, or has room kept for it.
    pub fn home(&self) -> Option<&str> {
        self.node.as_deref().or(self.nominated.as_deref().filter(|_| !self.lapsed && !self.leaving))
    }
}

/// Admission writes the annotation only into a pod whose containers read it.
fn requested_compute_limit(pod: &Pod) -> Option<u32> {
    pod.annotations().get(COMPUTE_LIMIT_ANNOTATION)?;
    Record::of(pod)?.share?.spec.requested_compute_limit()
}

/// Among pods, a later change has a greater resource version.
pub fn version(pod: &Pod) -> u64 {
    pod.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
