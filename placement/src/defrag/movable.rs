//! Which pods may be moved: those that something will replace, and whose replacement can be foreseen.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    cluster::ClusterState,
    pod_info::{PodInfo, Stage},
};

/// The annotations by which a pod asks not to be moved, as node autoscalers read them.
const DO_NOT_MOVE: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), ("karpenter.sh/do-not-disrupt", "true")];

/// Why a pod may not be moved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    NoController,
    Job,
    OtherController,
    Annotated,
    BypassedScheduler,
    DependsOnOtherPods,
    Starting,
    HigherPriority,
    SameGpu,
    Budget,
    ShareChanged,
    NotInPlan,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoController => "has no controller to replace it",
            Self::Job => "belongs to a Job, which would lose its work",
            Self::OtherController => "does not belong to a Deployment, ReplicaSet or StatefulSet",
            Self::Annotated => "has an annotation that forbids its eviction",
            Self::BypassedScheduler => "was not placed by gpushare's scheduler",
            Self::DependsOnOtherPods => "has a required pod affinity or spread constraint",
            Self::Starting => "is still starting",
            Self::HigherPriority => "has a higher priority than the waiting pod",
            Self::SameGpu => "must stay with its share's other pods, by placement SameGpu",
            Self::Budget => "is protected by a PodDisruptionBudget",
            Self::ShareChanged => "would be replaced by a different pod, as its GpuShare has changed or is gone",
            Self::NotInPlan => "is not in the plan",
        })
    }
}

/// What the pod's own manifest has against a move.
pub fn obstacle_in_manifest(pod: &Pod) -> Option<Obstacle> {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    let Some(controller) = controller else { return Some(Obstacle::NoController) };
    let is_annotated = |(name, value): &(&str, &str)| pod.annotations().get(*name).is_some_and(|own| own == value);
    match (controller.api_version.as_str(), controller.kind.as_str()) {
        ("apps/v1", "ReplicaSet" | "StatefulSet") | ("v1", "ReplicationController") => {
            DO_NOT_MOVE.iter().any(is_annotated).then_some(Obstacle::Annotated)
        }
        ("batch/v1", "Job") => Some(Obstacle::Job),
        _ => Some(Obstacle::OtherController),
    }
}

/// Every obstacle but a disruption budget. A replacement of higher priority would take the room that the move frees.
pub(super) fn obstacle(cluster: &ClusterState, pod: &PodInfo, waiting: &PodInfo) -> Option<Obstacle> {
    let pinned = cluster.fit_input(&pod.request).pinned_gpus;
    let has_company = |pinned: u32| pinned > 1 || pod.request.share == waiting.request.share;
    let checks = [
        (pod.plan.is_empty(), Obstacle::BypassedScheduler),
        (pod.constraints.depends_on_other_pods, Obstacle::DependsOnOtherPods),
        (pod.stage != Stage::Allocated, Obstacle::Starting),
        (pod.request.priority > waiting.request.priority, Obstacle::HigherPriority),
        (pinned.is_some_and(|gpus| has_company(gpus.values().sum())), Obstacle::SameGpu),
    ];
    pod.immovable.or(checks.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)))
}
