//! `top`'s rows on what a team can still get: each share's room, the quotas, and the workloads that get no pods. They
//! need no rights outside the namespace. Scripts read `-o json`, so the field names must not change.

use gpushare_api::{
    GpuShare,
    condition::{self, READY},
    names::MAX_ISOLATED_GPUS_LABEL,
    share_status::{BlockedWorkload, RoomLimit},
};
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TeamRows {
    pub shares: Vec<ShareRow>,
    pub quotas: Vec<QuotaRow>,
    pub blocked_workloads: Vec<BlockedRow>,
}

/// A figure that the operator has not reported is null.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareRow {
    pub namespace: String,
    pub name: String,
    pub memory_gib: u32,
    pub largest_free_gib: Option<u32>,
    pub room_for_pods: Option<u32>,
    pub room_limited_by: Option<RoomLimit>,
    /// Of its condition `Ready`.
    pub reason: Option<String>,
    /// Why it is not ready, unless the row of a waiting pod or a blocked workload says so.
    pub message: Option<String>,
}

/// One limit of a ResourceQuota. The amounts are Kubernetes quantities.
#[derive(Debug, Serialize)]
pub struct QuotaRow {
    pub namespace: String,
    pub name: String,
    pub resource: String,
    pub used: Option<String>,
    pub hard: String,
}

#[derive(Debug, Serialize)]
pub struct BlockedRow {
    pub namespace: String,
    pub share: String,
    #[serde(flatten)]
    pub workload: BlockedWorkload,
}

impl TeamRows {
    pub fn of(shares: &[GpuShare], quotas: &[ResourceQuota]) -> Self {
        let blocked = shares.iter().flat_map(|share| {
            share.status.iter().flat_map(|status| &status.blocked_workloads).map(|workload| BlockedRow {
                namespace: share.namespace().unwrap_or_default(),
                share: share.name_any(),
                workload: workload.clone(),
            })
        });
        Self {
            shares: shares.iter().map(share_row).collect(),
            quotas: quotas.iter().flat_map(|quota| quota_rows(quota, shares)).collect(),
            blocked_workloads: blocked.collect(),
        }
    }
}

fn share_row(share: &GpuShare) -> ShareRow {
    let status = share.status.as_ref();
    let ready = status.and_then(|status| condition::find(&status.conditions, READY));
    let is_explained = status.is_some_and(|status| !status.waiting.is_empty() || !status.blocked_workloads.is_empty());
    ShareRow {
        namespace: share.namespace().unwrap_or_default(),
        name: share.name_any(),
        memory_gib: share.spec.memory.gib(),
        largest_free_gib: status.and_then(|status| status.largest_free_gib),
        room_for_pods: status.and_then(|status| status.room_for_pods),
        room_limited_by: status.and_then(|status| status.room_limited_by),
        reason: ready.map(|ready| ready.reason.clone()),
        message: ready.filter(|ready| ready.status != "True" && !is_explained).map(|ready| ready.message.clone()),
    }
}

fn quota_rows(quota: &ResourceQuota, shares: &[GpuShare]) -> Vec<QuotaRow> {
    let row = |resource: &str, used, hard: &String| QuotaRow {
        namespace: quota.namespace().unwrap_or_default(),
        name: quota.name_any(),
        resource: resource.into(),
        used,
        hard: hard.clone(),
    };
    let used = |resource| Some(quota.status.as_ref()?.used.as_ref()?.get(resource)?.0.clone());
    let limits = quota.spec.iter().flat_map(|spec| spec.hard.iter().flatten());
    let of_gpus = limits.filter(|(resource, _)| resource.contains("gpushare.dev/") || resource.contains("/gpu"));
    let isolation = quota.labels().get(MAX_ISOLATED_GPUS_LABEL).map(|hard| {
        // Only a share with isolation reports it, so a namespace that has none keeps no GPU.
        let mut own = shares.iter().filter(|share| share.metadata.namespace == quota.metadata.namespace);
        let used = own.find_map(|share| share.status.as_ref()?.isolated_gpus).map_or(0, |gpus| gpus.used);
        row(MAX_ISOLATED_GPUS_LABEL, Some(used.to_string()), hard)
    });
    of_gpus.map(|(resource, hard)| row(resource, used(resource), &hard.0)).chain(isolation).collect()
}
