//! Evicts a pod, and reads the API server's refusal.

use std::fmt;

use anyhow::Result;
use gpushare_api::key::Key;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    api::{DeleteParams, EvictParams, PostParams, Preconditions},
    core::Status,
};

use crate::cluster::Cluster;

#[derive(Debug)]
pub enum Refusal {
    /// There is no longer a pod of that name and UID.
    Gone,
    Forbidden(String),
    /// Usually a disruption budget.
    Other(String),
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        // Only the cause names the budget.
        let cause = status.details.and_then(|details| details.causes.into_iter().next());
        match status.code {
            404 | 409 => Self::Gone,
            403 => Self::Forbidden(status.message),
            _ => Self::Other(cause.map_or(status.message, |cause| cause.message)),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gone => f.write_str("the pod is gone"),
            Self::Forbidden(message) | Self::Other(message) => f.write_str(message.trim_end_matches('.')),
        }
    }
}

pub async fn evict(cluster: &Cluster, pod: &Key, uid: &str, dry_run: bool) -> Result<Result<(), Refusal>> {
    let preconditions = Some(Preconditions { uid: Some(uid.into()), resource_version: None });
    let params = EvictParams {
        delete_options: Some(DeleteParams { preconditions, dry_run, ..DeleteParams::default() }),
        post_options: PostParams { dry_run, field_manager: None },
    };
    let answer = cluster.ask(cluster.in_namespace::<Pod>(&pod.namespace).evict(&pod.name, &params)).await?;
    Ok(answer.map(drop).map_err(Refusal::from))
}
