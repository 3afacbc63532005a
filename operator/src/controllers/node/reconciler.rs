//! Carries out the actions that one node needs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpushare_api::{GpuNode, condition::Verdict, names::KEEPER_LABEL, node::KEEPER_UP_TO_DATE};
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, ListParams, Patch, Preconditions},
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::{
    actions::NodeAction,
    index::{NodeIndex, is_mps_client},
};
use crate::{controllers::runner, watch::Key, write};

const CONCURRENCY: u16 = 2;
/// With [`CONCURRENCY`], this limits the actions to 20 a second.
const PAUSE_AFTER_ACTION: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct NodeReconciler {
    client: Client,
    index: Arc<Mutex<NodeIndex>>,
    performed: Family<[(&'static str, &'static str); 2], Counter>,
}

impl NodeReconciler {
    pub fn new(client: &Client, index: Arc<Mutex<NodeIndex>>, registry: &mut Registry) -> Self {
        let performed = Family::default();
        registry.register("node_chores", "Actions of the GPU node controller, by kind and outcome", performed.clone());
        Self { client: client.clone(), index, performed }
    }

    pub async fn run(&self) {
        runner::run::<Node, _>(self.index.clone(), CONCURRENCY, |key| self.clone().reconcile(key)).await;
    }

    /// An action that fails does not stop the others. The first failure is returned, so that the node is retried.
    async fn reconcile(self, node: Key) -> anyhow::Result<()> {
        let actions = self.index.lock().unwrap().actions(&node);
        let mut result = Ok(());
        for action in actions {
            let name = action.name();
            let outcome = self.perform(&node, action).await.context(name);
            self.performed.get_or_create(&[("chore", name), ("outcome", write::outcome(&outcome))]).inc();
            result = result.and(outcome);
            sleep(PAUSE_AFTER_ACTION).await;
        }
        result
    }

    async fn perform(&self, key: &Key, action: NodeAction) -> anyhow::Result<()> {
        let node = key.name.as_str();
        match action {
            NodeAction::LabelNode => set_keeper_label(&self.client, node, Some("true")).await,
            NodeAction::ReleaseNode => {
                self.confirm_idle(node).await?;
                info!(node, "releasing a node that is no longer enabled and has no share pods");
                let gpu_nodes = Api::<GpuNode>::all(self.client.clone());
                write::unless_gone(gpu_nodes.delete(node, &DeleteParams::default())).await?;
                set_keeper_label(&self.client, node, None).await
            }
            NodeAction::ReplaceKeeper { pod, uid } => {
                self.confirm_idle(node).await?;
                info!(node, "replacing the outdated keeper {pod}");
                self.delete_pod(&pod, uid).await
            }
            NodeAction::ReportKeeper(verdict) => self.write_keeper_condition(key, verdict).await,
            NodeAction::ClearRejectedPod { pod, uid } => {
                info!(node, "deleting the pod {pod}, which the kubelet rejected");
                self.delete_pod(&pod, uid).await
            }
        }
    }

    /// Lists the node's pods from the API server. The watch may lag, and stopping the keeper would break any share pod.
    async fn confirm_idle(&self, node: &str) -> anyhow::Result<()> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::all(self.client.clone()).list(&on_node).await.context("list the node's pods")?;
        ensure!(!pods.iter().any(is_mps_client), "a share pod has just arrived");
        Ok(())
    }

    async fn write_keeper_condition(&self, node: &Key, verdict: Verdict) -> anyhow::Result<()> {
        let previous = self.index.lock().unwrap().keeper_condition(node).cloned();
        let condition = verdict.into_condition(KEEPER_UP_TO_DATE, previous.as_slice(), Timestamp::now());
        let patch = Patch::Apply(json!({
            "apiVersion": GpuNode::api_version(&()),
            "kind": GpuNode::kind(&()),
            "status": {"conditions": [condition]},
        }));
        let gpu_nodes = Api::<GpuNode>::all(self.client.clone());
        write::unless_gone(gpu_nodes.patch_status(&node.name, &write::as_operator().force(), &patch)).await
    }

    async fn delete_pod(&self, pod: &Key, uid: String) -> anyhow::Result<()> {
        let only_this = DeleteParams::default().preconditions(Preconditions { uid: Some(uid), resource_version: None });
        write::unless_gone(Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).delete(&pod.name, &only_this))
            .await
    }
}

/// `None` removes the label.
pub async fn set_keeper_label(client: &Client, node: &str, value: Option<&str>) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": {KEEPER_LABEL: value}}}));
    write::unless_gone(Api::<Node>::all(client.clone()).patch_metadata(node, &write::as_operator(), &patch)).await
}
