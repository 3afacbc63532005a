//! One view of everything that runs pods: a Deployment, StatefulSet, DaemonSet, ReplicaSet, Job, CronJob or bare Pod.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{Pod, PodTemplateSpec},
};
use kube::core::ObjectMeta;

const REPLICA_FAILURE: &str = "ReplicaFailure";

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub kind: String,
    pub metadata: ObjectMeta,
    /// The pod that its template describes. For a bare pod, the pod itself.
    pub pod: Pod,
    /// Of a CronJob: the metadata of its Jobs, which does not reach their pods.
    pub job_metadata: Option<ObjectMeta>,
    pub demand: Demand,
    /// Of a Deployment or a ReplicaSet: why its pods cannot be created, from its condition `ReplicaFailure`.
    pub replica_failure: Option<String>,
}

/// Whether a workload wants pods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Demand {
    /// It has its pods, running or not. A CronJob leaves that to its Jobs.
    #[default]
    Met,
    /// It has fewer pods than it wants.
    Unmet,
    /// It is scaled to zero or suspended.
    Paused,
    /// It will never want a pod again.
    Finished,
}

impl Demand {
    fn of(wanted: i32, created: i32) -> Self {
        match wanted {
            0 => Self::Paused,
            _ if created < wanted => Self::Unmet,
            _ => Self::Met,
        }
    }
}

impl Workload {
    fn new(kind: &str, metadata: ObjectMeta, template: PodTemplateSpec, demand: Demand) -> Self {
        let pod = Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
        let metadata = ObjectMeta { managed_fields: None, ..metadata };
        Self { kind: kind.into(), metadata, pod, demand, ..Self::default() }
    }

    pub fn is_pod(&self) -> bool {
        self.kind == "Pod"
    }

    /// The field that holds the labels of its pods.
    pub fn labels_path(&self) -> &'static str {
        match self.kind.as_str() {
            "Pod" => "metadata.labels",
            "CronJob" => "spec.jobTemplate.spec.template.metadata.labels",
            "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" | "Job" => "spec.template.metadata.labels",
            _ => "its pod template's metadata.labels",
        }
    }
}

impl From<Pod> for Workload {
    fn from(pod: Pod) -> Self {
        let demand = if crate::pod::has_ended(&pod) { Demand::Finished } else { Demand::Met };
        Self { kind: "Pod".into(), metadata: pod.metadata.clone(), pod, demand, ..Self::default() }
    }
}

impl From<Deployment> for Workload {
    fn from(Deployment { metadata, spec, status }: Deployment) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let demand = Demand::of(spec.replicas.unwrap_or(1), status.replicas.unwrap_or(0));
        let failure =
            status.conditions.into_iter().flatten().find(|c| c.type_ == REPLICA_FAILURE && c.status == "True");
        let replica_failure = failure.and_then(|condition| condition.message);
        Self { replica_failure, ..Self::new("Deployment", metadata, spec.template, demand) }
    }
}

impl From<ReplicaSet> for Workload {
    fn from(ReplicaSet { metadata, spec, status }: ReplicaSet) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let demand = Demand::of(spec.replicas.unwrap_or(1), status.replicas);
        let failure =
            status.conditions.into_iter().flatten().find(|c| c.type_ == REPLICA_FAILURE && c.status == "True");
        let replica_failure = failure.and_then(|condition| condition.message);
        Self { replica_failure, ..Self::new("ReplicaSet", metadata, spec.template.unwrap_or_default(), demand) }
    }
}

impl From<StatefulSet> for Workload {
    fn from(StatefulSet { metadata, spec, status }: StatefulSet) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        Self::new("StatefulSet", metadata, spec.template, Demand::of(spec.replicas.unwrap_or(1), status.replicas))
    }
}

impl From<DaemonSet> for Workload {
    fn from(DaemonSet { metadata, spec, status }: DaemonSet) -> Self {
        let status = status.unwrap_or_default();
        // Its controller may write no status at all for as long as every pod is refused.
        let demand = match status.observed_generation {
            observed if observed != metadata.generation => Demand::Unmet,
            _ => Demand::of(status.desired_number_scheduled, status.current_number_scheduled),
        };
        Self::new("DaemonSet", metadata, spec.unwrap_or_default().template, demand)
    }
}

impl From<Job> for Workload {
    fn from(Job { metadata, spec, status }: Job) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let mut conditions = status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        let demand = if conditions.any(|condition| ["Complete", "Failed"].contains(&condition.type_.as_str())) {
            Demand::Finished
        } else if spec.suspend == Some(true) {
            Demand::Paused
        } else {
            let remaining = spec.completions.map_or(i32::MAX, |all| all - status.succeeded.unwrap_or(0));
            Demand::of(spec.parallelism.unwrap_or(1).min(remaining), status.active.unwrap_or(0))
        };
        Self::new("Job", metadata, spec.template, demand)
    }
}

impl From<CronJob> for Workload {
    fn from(CronJob { metadata, spec, .. }: CronJob) -> Self {
        let spec = spec.unwrap_or_default();
        let demand = if spec.suspend == Some(true) { Demand::Paused } else { Demand::Met };
        let template = spec.job_template.spec.unwrap_or_default().template;
        Self { job_metadata: spec.job_template.metadata, ..Self::new("CronJob", metadata, template, demand) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_job_wants_pods_only_for_the_work_that_is_left() {
        for (spec, status, expected) in [
            (json!({}), json!({}), Demand::Unmet),
            (json!({"parallelism": 3, "completions": 5}), json!({"active": 2, "succeeded": 1}), Demand::Unmet),
            (json!({"parallelism": 3, "completions": 5}), json!({"active": 2, "succeeded": 3}), Demand::Met),
            (json!({"suspend": true}), json!({}), Demand::Paused),
            (json!({}), json!({"conditions": [{"type": "Failed", "status": "True"}]}), Demand::Finished),
        ] {
            let job: Job = from_value(json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(Workload::from(job).demand, expected, "{spec} {status}");
        }
    }
}
