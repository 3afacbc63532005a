//! `gpushare-operator clean-up`: after an uninstall, removes what Helm does not know of: node labels, GpuNodes,
//! Leases and the operator's ConfigMap.

use std::time::Duration;

use anyhow::Context;
use gpushare_api::{
    GpuNode,
    names::{COMPONENT_LABEL, KEEPER_LABEL, MODEL_LABEL_PREFIX},
};
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::{OPERATOR, controllers::node::patch_labels, uninstall_check, write};

/// How long to wait for our pods. One on a node that is down is never removed.
const POD_EXIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// A Lease of this namespace to delete, besides the operator's.
    #[arg(long = "lease")]
    leases: Vec<String>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = Client::try_default().await.context("find the API server")?;
    // `helm template | kubectl apply` runs hooks along with everything else.
    let operator = Api::<Deployment>::default_namespaced(client.clone()).get_metadata_opt(OPERATOR).await;
    if operator.context("look for the operator")?.is_some_and(|found| found.metadata.deletion_timestamp.is_none()) {
        info!("gpushare is installed: there is nothing to clean up");
        return Ok(());
    }
    match timeout(POD_EXIT_TIMEOUT, pods_gone(&client)).await {
        Ok(outcome) => outcome.context("wait for gpushare's pods to exit")?,
        Err(_) => warn!("some of gpushare's pods have not exited yet"),
    }

    let (all, now) = (ListParams::default(), DeleteParams::default());
    for node in Api::<Node>::all(client.clone()).list_metadata(&all).await.context("list the nodes")? {
        let ours = node.labels().keys().filter(|label| *label == KEEPER_LABEL || label.starts_with(MODEL_LABEL_PREFIX));
        let removals: serde_json::Map<_, _> = ours.map(|label| (label.clone(), Value::Null)).collect();
        if !removals.is_empty() {
            patch_labels(&client, &node.name_any(), removals.into()).await.context("take our labels off a node")?;
        }
    }
    let gpu_nodes = Api::<GpuNode>::all(client.clone());
    write::unless_gone(gpu_nodes.delete_collection(&now, &all)).await.context("delete the GpuNodes")?;
    let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
    write::unless_gone(config_maps.delete(uninstall_check::NAME, &now)).await.context("delete the ConfigMap")?;
    let leases = Api::<Lease>::default_namespaced(client);
    for name in options.leases.iter().map(String::as_str).chain([OPERATOR]) {
        write::unless_gone(leases.delete(name, &now)).await.with_context(|| format!("delete the Lease {name}"))?;
    }
    Ok(())
}

/// Waits, so that MPS has stopped on every node by the time that `helm uninstall` returns.
async fn pods_gone(client: &Client) -> kube::Result<()> {
    let ours = ListParams::default().labels(&format!("app.kubernetes.io/name=gpushare,{COMPONENT_LABEL}!=clean-up"));
    while !Api::<Pod>::default_namespaced(client.clone()).list_metadata(&ours).await?.items.is_empty() {
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
