//! What the share controller keeps of a namespace: its ResourceQuotas, its limit of isolated GPUs, and the level of
//! Pod Security that it enforces.

use std::collections::BTreeMap;

use gpushare_api::{
    names::{MAX_ISOLATED_GPUS_LABEL, MEMORY_RESOURCE},
    quantity,
    share_status::MemoryQuota,
};
use k8s_openapi::{api::core::v1::ResourceQuota, jiff::Timestamp};
use kube::core::ObjectMeta;

const POD_SECURITY_LABEL: &str = "pod-security.kubernetes.io/enforce";

#[derive(Debug, Default, PartialEq)]
pub struct NamespacePolicy {
    pub labels: Option<NamespaceLabels>,
    pub quotas: BTreeMap<String, Quota>,
}

#[derive(Debug, PartialEq)]
pub struct NamespaceLabels {
    max_isolated_gpus: Option<u32>,
    pub pod_security: Option<String>,
    pub changed: Timestamp,
}

#[derive(Debug, PartialEq)]
pub struct Quota {
    /// By the names in its `hard`.
    pub resources: BTreeMap<String, QuotaUsage>,
    /// It counts only some pods, such as those of one priority class.
    is_scoped: bool,
    max_isolated_gpus: Option<u32>,
}

/// In thousandths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuotaUsage {
    pub used: u64,
    pub hard: u64,
}

impl NamespaceLabels {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self {
            max_isolated_gpus: max_isolated_gpus(metadata),
            pod_security: metadata.labels.as_ref().and_then(|labels| labels.get(POD_SECURITY_LABEL)).cloned(),
            changed: last_change(metadata),
        }
    }
}

impl Quota {
    /// Admission goes by the quota's status, so this does too.
    pub fn of(quota: &ResourceQuota) -> Self {
        let (spec, status) = (quota.spec.clone().unwrap_or_default(), quota.status.clone().unwrap_or_default());
        let usage = |resource: &String| {
            let used = quantity::millis(status.used.as_ref(), resource).unwrap_or(0);
            Some((resource.clone(), QuotaUsage { used, hard: quantity::millis(status.hard.as_ref(), resource)? }))
        };
        Self {
            resources: status.hard.iter().flat_map(BTreeMap::keys).filter_map(usage).collect(),
            is_scoped: spec.scope_selector.is_some() || spec.scopes.is_some_and(|scopes| !scopes.is_empty()),
            max_isolated_gpus: max_isolated_gpus(&quota.metadata),
        }
    }
}

impl NamespacePolicy {
    /// Of the quotas that count every pod, the one with the least GPU memory left.
    pub fn memory_quota(&self) -> Option<MemoryQuota> {
        let gib = |millis: u64| u32::try_from(millis / 1000).unwrap_or(u32::MAX);
        let quotas = self.quotas.iter().filter(|(_, quota)| !quota.is_scoped).filter_map(|(name, quota)| {
            let (_, usage) = quota.resources.iter().find(|(resource, _)| is_gpu_memory(resource))?;
            Some(MemoryQuota { name: name.clone(), used_gib: gib(usage.used), hard_gib: gib(usage.hard) })
        });
        quotas.min_by_key(|quota| quota.hard_gib.saturating_sub(quota.used_gib))
    }

    /// The lowest of the labels on the namespace and its quotas.
    pub fn max_isolated_gpus(&self) -> Option<u32> {
        let own = self.labels.as_ref().and_then(|labels| labels.max_isolated_gpus);
        self.quotas.values().filter_map(|quota| quota.max_isolated_gpus).chain(own).min()
    }
}

/// Whether a quota's resource is the one that shares ask for.
pub fn is_gpu_memory(resource: &str) -> bool {
    resource.strip_prefix("requests.") == Some(MEMORY_RESOURCE)
}

/// When anything but the object's status was last written, to the second.
pub fn last_change(metadata: &ObjectMeta) -> Timestamp {
    let writers = metadata.managed_fields.iter().flatten().filter(|writer| writer.subresource.is_none());
    let times = writers.filter_map(|writer| writer.time.as_ref()).chain(&metadata.creation_timestamp);
    times.map(|time| time.0).max().unwrap_or_default()
}

/// As in placement, a limit that is not a whole number counts as 0.
fn max_isolated_gpus(metadata: &ObjectMeta) -> Option<u32> {
    Some(metadata.labels.as_ref()?.get(MAX_ISOLATED_GPUS_LABEL)?.parse().unwrap_or(0))
}
