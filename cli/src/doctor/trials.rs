//! Asks the webhook, by creating pods as dry runs. That tells a user with rights in one namespace what only the
//! operator knows: whether it would admit a template, and which resources no node offers.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use gpushare_api::{
    mistake,
    names::{MEMORY_RESOURCE, SHARE_LABEL, SIDECAR_RESOURCE, WHOLE_RESOURCE},
    workload::Demand,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::PostParams,
    core::{ObjectMeta, Request, Status},
};
use serde_json::{Map, json};
use tokio::time::timeout;

use super::family::{Family, Refusal};
use crate::{cluster::Cluster, pods};

/// In the API server's message when our webhook refuses a pod.
pub const DENIED: &str = ".gpushare.dev\" denied the request: ";
/// No node offers it, so the webhook's warning always comes, and names the resource for whole GPUs.
const ABSENT_RESOURCE: &str = "nvidia.com/gpu.absent";
const MAX_RESOURCES: usize = 8;
const MAX_TEMPLATES: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What the webhook has said of the cluster's resources.
pub struct Resources {
    pub whole_gpu: String,
    pub unoffered: BTreeSet<String>,
}

impl Default for Resources {
    fn default() -> Self {
        Self { whole_gpu: WHOLE_RESOURCE.into(), unoffered: BTreeSet::new() }
    }
}

fn dry_run() -> PostParams {
    PostParams { dry_run: true, ..PostParams::default() }
}

/// A pod that asks for one of each resource, and is made to pass restricted Pod Security and quotas.
fn pod_asking_for<'a>(resources: impl IntoIterator<Item = &'a str>) -> Result<Pod> {
    let amounts = resources.into_iter().map(|name| (name, "1")).chain([("cpu", "100m"), ("memory", "128Mi")]);
    let limits: Map<_, _> = amounts.map(|(name, amount)| (name.to_owned(), json!(amount))).collect();
    Ok(serde_json::from_value(json!({
        "metadata": {"generateName": "gpushare-doctor-"},
        "spec": {
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "probe",
                "image": "never-pulled:1",
                "resources": {"limits": limits},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    }))?)
}

/// A share pod as the API server would have stored it. Only the API server can tell whether it reaches the webhook.
pub async fn share_pod(cluster: &Cluster) -> Result<Result<Pod, Status>> {
    let pod = pod_asking_for([MEMORY_RESOURCE])?;
    cluster.ask(cluster.in_namespace(cluster.namespace()).create(&dry_run(), &pod)).await
}

/// Asks about the resources of the families that have no pod on a node.
pub async fn resources(cluster: &Cluster, families: &[Family]) -> Result<Resources> {
    let unplaced = families.iter().filter(|family| {
        let mut pods = family.live_pods().peekable();
        pods.peek().is_none() || pods.any(|pod| pods::node(pod).is_none())
    });
    let asked: BTreeSet<_> = unplaced.flat_map(|family| mistake::gpu_resources(&family.root.pod)).collect();
    let asked = asked.into_iter().filter(|name| ![MEMORY_RESOURCE, SIDECAR_RESOURCE].contains(name));
    let pod = pod_asking_for(asked.take(MAX_RESOURCES).chain([ABSENT_RESOURCE]))?;

    // The typed client drops the answer's warnings.
    let api = cluster.in_namespace::<Pod>(cluster.namespace());
    let request = Request::new(api.resource_url()).create(&dry_run(), serde_json::to_vec(&pod)?)?;
    let mut resources = Resources::default();
    let Ok(Ok(answer)) = timeout(TIMEOUT, api.into_client().send(request.map(Into::into))).await else {
        return Ok(resources);
    };
    for header in answer.headers().get_all("warning") {
        let warning = header.to_str().unwrap_or_default().replace('\\', "");
        if let Some((unoffered, whole_gpu)) = mistake::read_unoffered(&warning) {
            resources.unoffered.insert(unoffered.into());
            resources.whole_gpu = whole_gpu.into();
        }
    }
    Ok(resources)
}

/// Tries the templates that have not been put to the test by a pod, as that of a CronJob before its first run.
pub async fn foresee_refusals(cluster: &Cluster, families: &mut [Family]) {
    let untried = families.iter_mut().filter(|family| {
        let pod = &family.root.pod;
        (pod.labels().contains_key(SHARE_LABEL) || pods::asks_for_gpu(pod))
            && family.root.demand != Demand::Finished
            && family.refusal.is_none()
            && family.live_pods().next().is_none()
            // Otherwise it is a pod that stands for an unknown template.
            && pod.metadata.uid.is_none()
    });
    join_all(untried.take(MAX_TEMPLATES).map(async |family| {
        let Pod { metadata: ObjectMeta { labels, annotations, .. }, spec, .. } = family.root.pod.clone();
        let metadata =
            ObjectMeta { generate_name: Some("gpushare-doctor-".into()), labels, annotations, ..Default::default() };
        let pod = Pod { metadata, spec, status: None };
        if let Ok(Err(status)) = cluster.ask(cluster.in_namespace(family.namespace()).create(&dry_run(), &pod)).await
            && status.message.contains(DENIED)
        {
            family.refusal = Some(Refusal { message: status.message, job: None, is_foreseen: true });
        }
    }))
    .await;
}
