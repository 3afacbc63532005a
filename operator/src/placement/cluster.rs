//! Placement's writes to pods.

use gpushare_api::names::{
    COMPUTE_LIMIT_ANNOTATION, NOMINATED_NODE_ANNOTATION, PLANNED_GPU_ANNOTATION, RETRY_ANNOTATION,
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::{Value, json};

use super::claim::{self, Guest};
use crate::watch::Key;

fn pods(client: &Client, key: &Key) -> Api<Pod> {
    Api::namespaced(client.clone(), &key.namespace)
}

/// Whether the object was no longer the one that the request was made for. Nothing was written then.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409))
}

/// Goes through the status, which every scheduler may write: the right to patch pods would let it change their images.
async fn patch(client: &Client, key: &Key, metadata: Value) -> kube::Result<u64> {
    let patch = Patch::Merge(json!({"metadata": metadata}));
    pods(client, key).patch_status(&key.name, &PatchParams::default(), &patch).await.map(|pod| claim::version(&pod))
}

/// Gives the pod a new version, if it is at `version` or none is given. That makes the scheduler look at it again,
/// and voids any binding that is on its way.
pub async fn touch(client: &Client, key: &Key, version: Option<u64>) -> kube::Result<u64> {
    let mut metadata = json!({"annotations": {RETRY_ANNOTATION: Timestamp::now().to_string()}});
    if let Some(version) = version {
        metadata["resourceVersion"] = version.to_string().into();
    }
    patch(client, key, metadata).await
}

pub async fn nominate(client: &Client, guest: &Guest, node: &str) -> kube::Result<u64> {
    let annotations = json!({NOMINATED_NODE_ANNOTATION: node});
    patch(client, &guest.key, json!({"resourceVersion": guest.version.to_string(), "annotations": annotations})).await
}

/// The API server refuses it if a disruption budget does.
pub async fn evict(client: &Client, victim: &Guest, dry_run: bool) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: Some(victim.uid.clone()), resource_version: None });
    let params = EvictParams {
        delete_options: Some(DeleteParams { preconditions, ..DeleteParams::default() }),
        post_options: PostParams { dry_run, field_manager: None },
    };
    pods(client, &victim.key).evict(&victim.key.name, &params).await.map(drop)
}

/// Sets the node, the plan and the compute limit in one write, if the pod is still at the version that the ledger knows.
pub async fn bind(client: &Client, guest: &Guest, compute_limit: Option<u32>) -> kube::Result<()> {
    let Guest { key, uid, version, node, plan, .. } = guest;
    let mut metadata = json!({"name": key.name, "uid": uid, "resourceVersion": version.to_string()});
    if !plan.is_empty() {
        metadata["annotations"] = json!({PLANNED_GPU_ANNOTATION: plan.join(",")});
    }
    if let Some(percent) = compute_limit {
        metadata["annotations"][COMPUTE_LIMIT_ANNOTATION] = percent.to_string().into();
    }
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": node}});
    pods(client, key)
        .create_subresource::<_, Value>("binding", &key.name, &PostParams::default(), &binding)
        .await
        .map(drop)
}
