//! What the share controller keeps of a ReplicaSet, StatefulSet, DaemonSet or Job whose template names a share.
//! Deployments and CronJobs are seen through the ReplicaSets and Jobs that they make.

use gpushare_api::names::SHARE_LABEL;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::PodTemplateSpec,
};
use kube::{Resource, ResourceExt};

use super::failed_create::{Cause, FAILED_CREATE, FailedCreate};

#[derive(Debug, PartialEq)]
pub struct Workload {
    pub uid: String,
    /// The kind and name that its user knows: for a ReplicaSet, those of its controller.
    pub kind: String,
    pub name: String,
    pub share: String,
    pub shortage: Shortage,
    pub revision: Option<Revision>,
}

/// Whether the controller has all the pods that it wants.
#[derive(Debug, PartialEq)]
pub enum Shortage {
    None,
    /// It has too few. Only an event can tell whether they were refused.
    Unexplained,
    /// Its condition says that they are refused. That keeps the first cause, even once there is another.
    Refused(FailedCreate),
}

/// A ReplicaSet's part in its Deployment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Revision {
    pub number: u64,
    pub deployment_replicas: i32,
    pub replicas: i32,
    pub created: i32,
    pub available: i32,
}

/// A kind of object that creates pods.
pub trait PodController: Resource<DynamicType = ()> {
    /// `None` if it has no bearing on any share's status now.
    fn workload(&self) -> Option<Workload>;
}

impl Workload {
    fn of<K: PodController>(object: &K, template: &PodTemplateSpec, shortage: Shortage) -> Option<Self> {
        let share = template.metadata.as_ref()?.labels.as_ref()?.get(SHARE_LABEL)?.clone();
        let (uid, kind, name) = (object.uid()?, K::kind(&()).into(), object.name_any());
        object.meta().deletion_timestamp.is_none().then_some(Self { uid, kind, name, share, shortage, revision: None })
    }
}

impl PodController for ReplicaSet {
    fn workload(&self) -> Option<Workload> {
        let (spec, status) = (self.spec.as_ref()?, self.status.as_ref()?);
        let replicas = spec.replicas.filter(|replicas| *replicas > 0)?;
        let failure = status.conditions.iter().flatten().find(|condition| {
            condition.status == "True"
                && condition.reason.as_deref() == Some(FAILED_CREATE)
                && status.replicas < replicas
        });
        let shortage = failure.map_or(Shortage::None, |condition| {
            Shortage::Refused(FailedCreate {
                seen: condition.last_transition_time.as_ref().map(|time| time.0).unwrap_or_default(),
                cause: Cause::of(condition.message.as_deref().unwrap_or_default()),
            })
        });
        let mut workload = Workload::of(self, spec.template.as_ref()?, shortage)?;
        if let Some(owner) = self.owner_references().iter().find(|owner| owner.controller == Some(true)) {
            (workload.kind, workload.name) = (owner.kind.clone(), owner.name.clone());
        }
        let note = |name| self.annotations().get(&format!("deployment.kubernetes.io/{name}"));
        let revision = || {
            Some(Revision {
                number: note("revision")?.parse().ok()?,
                deployment_replicas: note("desired-replicas")?.parse().ok()?,
                replicas,
                created: status.replicas,
                available: status.available_replicas.unwrap_or(0),
            })
        };
        Some(Workload { revision: revision(), ..workload })
    }
}

impl PodController for StatefulSet {
    fn workload(&self) -> Option<Workload> {
        let spec = self.spec.as_ref()?;
        let is_short = self.status.as_ref().map_or(0, |status| status.replicas) < spec.replicas.unwrap_or(1);
        Workload::of(self, &spec.template, is_short.then_some(Shortage::Unexplained)?)
    }
}

impl PodController for DaemonSet {
    fn workload(&self) -> Option<Workload> {
        let status = self.status.as_ref()?;
        let is_short = status.updated_number_scheduled.unwrap_or(0) < status.desired_number_scheduled;
        Workload::of(self, &self.spec.as_ref()?.template, is_short.then_some(Shortage::Unexplained)?)
    }
}

impl PodController for Job {
    fn workload(&self) -> Option<Workload> {
        let (spec, status) = (self.spec.as_ref()?, self.status.clone().unwrap_or_default());
        // Every condition of a Job means that it is suspended, is ending or has ended.
        let is_stopped = status.conditions.iter().flatten().any(|condition| condition.status == "True");
        let (parallelism, succeeded) = (spec.parallelism.unwrap_or(1), status.succeeded.unwrap_or(0));
        let wanted = match spec.completions {
            _ if is_stopped || spec.suspend == Some(true) => 0,
            Some(completions) => parallelism.min(completions - succeeded),
            None if succeeded > 0 => 0,
            None => parallelism,
        };
        Workload::of(self, &spec.template, (status.active.unwrap_or(0) < wanted).then_some(Shortage::Unexplained)?)
    }
}
