//! Finds the workloads of a share whose pods are refused.
//!
//! A controller retries ever more slowly, so its last error can be many minutes old. An error therefore counts only
//! while the workload is still short of pods, and while the quota, share or namespace that it names is as it was.

use std::time::Duration;

use gpushare_api::quantity;
use k8s_openapi::jiff::Timestamp;

use super::{
    failed_create::{Cause, FailedCreate},
    namespace::{NamespacePolicy, is_gpu_memory},
    status::StoredShare,
    workload::{Shortage, Workload},
    workload_index::{LatestEvent, WorkloadIndex},
};

/// Kubernetes' controllers retry at least every 1,000 s, so a refusal that lasts has a newer event than this.
const MAX_EVENT_AGE: Duration = Duration::from_secs(20 * 60);

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// Says which quota is full, and how full.
    Quota(String),
    Other(String),
    /// The cause is gone, and the controller has not tried again yet.
    Cured,
}

/// What a refusal is checked against.
#[derive(Clone, Copy)]
pub struct RefusalInput<'a> {
    pub name: &'a str,
    pub share: &'a StoredShare,
    pub policy: &'a NamespacePolicy,
    pub index: &'a WorkloadIndex,
    pub now: Timestamp,
}

impl RefusalInput<'_> {
    pub fn of_workload(&self, workload: &Workload) -> Option<Refusal> {
        let event = self.index.events.get(&workload.uid);
        match &workload.shortage {
            Shortage::None => None,
            Shortage::Unexplained => self.of_event(event?),
            Shortage::Refused(first) => {
                Some(self.check(event.map(|event| &event.failure).filter(|e| e.seen >= first.seen).unwrap_or(first)))
            }
        }
    }

    /// The kind, name and refusal of each controller whose template cannot be read. It is known to belong to the share
    /// if the webhook's error names the share, or if it has other pods there.
    pub fn of_unwatched(&self) -> impl Iterator<Item = (&str, &str, Refusal)> {
        self.index.events.iter().filter_map(|(uid, event)| {
            let (kind, name) = event.unwatched.as_ref()?;
            let share = event.failure.cause.share().or_else(|| Some(&self.index.pods.get(uid)?.share))?;
            let refusal = (share == self.name && !event.pod_was_created_since()).then(|| self.of_event(event))??;
            (refusal != Refusal::Cured).then_some((kind.as_str(), name.as_str(), refusal))
        })
    }

    fn of_event(&self, event: &LatestEvent) -> Option<Refusal> {
        if self.now.duration_since(event.failure.seen).unsigned_abs() > MAX_EVENT_AGE {
            return None;
        }
        // A quota lets a pod through whenever another ends, and is then full again.
        let refusal = self.check(&event.failure);
        (matches!(refusal, Refusal::Quota(_)) || !event.pod_was_created_since()).then_some(refusal)
    }

    fn check(&self, FailedCreate { seen, cause }: &FailedCreate) -> Refusal {
        let share_changed = self.share.changed >= *seen;
        let security_changed =
            cause.pod_security_level().zip(self.policy.labels.as_ref()).is_some_and(|(level, namespace)| {
                namespace.changed >= *seen && namespace.pod_security.as_deref() != Some(level)
            });
        match cause {
            Cause::Quota { name, requested } => {
                let shortage = requested.iter().find_map(|(resource, amount)| {
                    let now_asked = u64::from(self.share.spec.memory.gib()) * 1000;
                    let amount = if share_changed && is_gpu_memory(resource) { now_asked } else { *amount };
                    self.quota_shortage(name, resource, amount)
                });
                shortage.map_or(Refusal::Cured, Refusal::Quota)
            }
            _ if security_changed || (share_changed && cause.share().is_some()) => Refusal::Cured,
            Cause::Other(message) => Refusal::Other(message.clone()),
        }
    }

    fn quota_shortage(&self, quota: &str, resource: &str, amount: u64) -> Option<String> {
        let usage = self.policy.quotas.get(quota)?.resources.get(resource)?;
        let [used, hard, asked] = [usage.used, usage.hard, amount].map(quantity::spell);
        (usage.used.saturating_add(amount) > usage.hard)
            .then(|| format!("the quota {quota} has {used} of {hard} {resource} in use, and a pod needs {asked}"))
    }
}
