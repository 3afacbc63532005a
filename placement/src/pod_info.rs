//! What placement keeps of a GPU pod: its request, its node and GPUs, and how far its bind has come.

use std::{collections::BTreeMap, fmt, time::Duration};

use gpushare_api::{
    key::Key,
    names::{
        COMPUTE_LIMIT_ANNOTATION, MEMORY_RESOURCE, NOMINATED_GPUS_ANNOTATION, NOMINATED_NODE_ANNOTATION,
        SIDECAR_RESOURCE,
    },
    plan::Plan,
    pod,
    record::Record,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    defrag::{
        constraints::Constraints,
        movable::{self, Obstacle},
    },
    request::{GpuRequest, whole_resources},
};

/// How long capacity stays reserved for a nominated pod. The pod may have become unschedulable for another reason.
pub const NOMINATION_TIMEOUT: Duration = Duration::from_secs(30);

/// How far a pod has come towards its GPUs.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Pending,
    /// GPUs are reserved for it while its bind waits.
    Reserved,
    /// Its Binding has been sent, and the watch has not yet shown the result.
    Sent,
    /// Bound, but the kubelet may still have to choose its devices.
    Unallocated,
    Allocated,
}

/// The value of [`NOMINATED_GPUS_ANNOTATION`]. While pods are moved off these GPUs for a waiting pod, they take no other
/// pod of its priority or a lower one.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldGpus {
    pub uuids: Vec<String>,
    /// Any text that changes with each renewal. Placement times the hold by its own clock.
    pub renewed: String,
}

impl HeldGpus {
    fn of(pod: &Pod) -> Option<Box<Self>> {
        let (uuids, renewed) = pod.annotations().get(NOMINATED_GPUS_ANNOTATION)?.split_once('@')?;
        Some(Box::new(Self { uuids: uuids.split(',').map(String::from).collect(), renewed: renewed.into() }))
    }
}

impl fmt::Display for HeldGpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.uuids.join(","), self.renewed)
    }
}

/// A pod that names one of our resources. The scheduler leaves its bind to the extender even if the amount is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodInfo {
    pub key: Key,
    pub uid: String,
    pub request: GpuRequest,
    pub stage: Stage,
    /// Its node, from [`Stage::Reserved`] on.
    pub node: Option<String>,
    pub plan: Plan,
    /// Until it is bound: the compute limit that its share asks for, if the one in force depends on the GPU.
    pub requested_compute_limit: Option<u32>,
    /// Until it is bound: its [`pod::template`].
    pub template: String,
    /// The node on which pods are being preempted or moved for it.
    pub nominated: Option<String>,
    pub held_gpus: Option<Box<HeldGpus>>,
    /// It was not scheduled in time after that preemption, so the node's capacity is no longer reserved for it.
    pub nomination_expired: bool,
    pub terminating: bool,
    /// For disruption budgets.
    pub labels: BTreeMap<String, String>,
    pub constraints: Box<Constraints>,
    /// Why it may never be moved to make room for another pod.
    pub immovable: Option<Obstacle>,
    /// The resource version until the pod is bound. After that it is 0, so that changes to a running pod cost nothing.
    pub version: u64,
}

impl PodInfo {
    pub fn of(pod: &Pod, whole_resource: &str) -> Option<Self> {
        let mut limits = pod::containers(pod).filter_map(|container| container.resources.as_ref()?.limits.as_ref());
        let ours = || whole_resources(pod, whole_resource).chain([MEMORY_RESOURCE, SIDECAR_RESOURCE]);
        if pod::has_ended(pod) || !limits.any(|limits| ours().any(|resource| limits.contains_key(resource))) {
            return None;
        }
        let info = Self {
            key: Key::of(&pod.metadata),
            uid: pod.uid().unwrap_or_default(),
            request: GpuRequest::of(pod, whole_resource),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            labels: pod.labels().clone(),
            constraints: Box::new(Constraints::of(pod, whole_resource)),
            immovable: movable::obstacle_in_manifest(pod),
            ..Self::default()
        };
        let by_scheduler = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_ref());
        Some(match pod.spec.as_ref()?.node_name.clone().filter(|node| !node.is_empty()) {
            Some(node) => Self {
                stage: if pod::is_unallocated(pod) { Stage::Unallocated } else { Stage::Allocated },
                node: Some(node),
                plan: Plan::of(pod),
                ..info
            },
            None => Self {
                nominated: by_scheduler.or(pod.annotations().get(NOMINATED_NODE_ANNOTATION)).cloned(),
                held_gpus: HeldGpus::of(pod),
                requested_compute_limit: requested_compute_limit(pod),
                template: pod::template(pod),
                version: version(pod),
                ..info
            },
        })
    }

    /// The node on which it is bound, reserved or nominated.
    pub fn reserved_node(&self) -> Option<&str> {
        self.node.as_deref().or(self.nominated.as_deref().filter(|_| !self.nomination_expired && !self.terminating))
    }
}

/// Admission writes the annotation only into a pod whose containers read it.
fn requested_compute_limit(pod: &Pod) -> Option<u32> {
    pod.annotations().get(COMPUTE_LIMIT_ANNOTATION)?;
    Record::of(pod)?.share?.spec.requested_compute_limit()
}

/// The resource version as a number. Among pods, a later change has a greater one.
pub fn version(pod: &Pod) -> u64 {
    pod.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
