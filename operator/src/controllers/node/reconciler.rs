//! Carries out the actions that one node needs.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use gpushare_api::{
    GpuNode,
    condition::{READY, Verdict},
    names::KEEPER_LABEL,
    node::KEEPER_UP_TO_DATE,
    reason::{EventReason, NodeReadyReason},
};
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions},
    runtime::events::{Event, EventType, Recorder},
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    actions::NodeAction,
    eviction::{self, AffectedPod, Cause, Step},
    index::{NodeIndex, is_mps_client, is_ready, is_running},
};
use crate::{OPERATOR, controllers::runner, watch::Key, write};

const CONCURRENCY: u16 = 2;
/// With [`CONCURRENCY`], this limits the actions to 20 a second.
const PAUSE_AFTER_ACTION: Duration = Duration::from_millis(100);
/// Between two warnings to a pod that stays on a failed GPU. Events expire after an hour.
const REMINDER_INTERVAL: Duration = Duration::from_secs(30 * 60);
/// Between two attempts to evict a pod that its disruption budget protects.
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// The same during a drain, as in `kubectl drain`.
const DRAIN_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const EVICTION_TIMEOUT: Duration = Duration::from_secs(20);
/// Of the condition `Ready`. A write under the operator's usual name would remove `KeeperUpToDate`, and the reverse.
const PLUGIN_GONE_MANAGER: &str = "gpushare-operator-plugin-gone";

#[derive(Clone)]
pub struct NodeReconciler {
    client: Client,
    /// For evictions. The usual client would retry each refusal by a disruption budget, since that has the status 429.
    no_retries: Client,
    recorder: Recorder,
    index: Arc<Mutex<NodeIndex>>,
    performed: Family<[(&'static str, &'static str); 2], Counter>,
}

impl NodeReconciler {
    pub fn new(client: &Client, no_retries: Client, index: Arc<Mutex<NodeIndex>>, registry: &mut Registry) -> Self {
        let performed = Family::default();
        registry.register("node_chores", "Actions of the GPU node controller, by kind and outcome", performed.clone());
        Self {
            client: client.clone(),
            no_retries,
            recorder: Recorder::new(client.clone(), OPERATOR.into()),
            index,
            performed,
        }
    }

    pub async fn run(&self) {
        runner::run::<Node, _>(self.index.clone(), CONCURRENCY, |key| self.clone().reconcile(key)).await;
    }

    /// An action that fails does not stop the others. The first failure is returned, so that the node is retried.
    async fn reconcile(self, node: Key) -> anyhow::Result<()> {
        let actions = self.index.lock().unwrap().take_actions(&node, Instant::now());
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
            NodeAction::LabelModels(changes) => patch_labels(&self.client, node, json!(changes)).await,
            NodeAction::ReleaseNode => {
                ensure!(!self.pods_on(node).await?.iter().any(is_mps_client), "a share pod has just arrived");
                info!(node, "releasing a node that is no longer enabled and has no share pods");
                self.remove_gpu_node(node).await?;
                set_keeper_label(&self.client, node, None).await
            }
            NodeAction::ReleaseDriver => {
                ensure!(!self.pods_on(node).await?.iter().any(is_mps_client), "a share pod has just arrived");
                info!(node, "removing the keeper while the GPU Operator replaces the driver");
                set_keeper_label(&self.client, node, None).await
            }
            NodeAction::ReplaceKeeper { pod, uid } => {
                let pods = self.pods_on(node).await?;
                let runs = pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(&uid) && is_running(pod));
                ensure!(!runs || !pods.iter().any(is_mps_client), "a share pod has just arrived");
                info!(node, "replacing the outdated keeper {pod}");
                self.delete_pod(&pod, uid).await
            }
            NodeAction::ReportKeeper(verdict) => self.write_keeper_condition(key, verdict).await,
            NodeAction::ReportPluginGone => self.report_plugin_gone(key).await,
            NodeAction::ClearGpu(affected) => {
                let delay = timeout(EVICTION_TIMEOUT, self.clear_gpu(node, &affected)).await??;
                self.index.lock().unwrap().postpone(key, &affected, delay);
                Ok(())
            }
            NodeAction::ClearRejectedPod { pod, uid } => {
                info!(node, "deleting the pod {pod}, which the kubelet rejected");
                self.delete_pod(&pod, uid).await
            }
        }
    }

    /// One with cordons or reservations only loses its status, since a node is also disabled for a driver upgrade.
    async fn remove_gpu_node(&self, node: &str) -> anyhow::Result<()> {
        let gpu_nodes = Api::<GpuNode>::all(self.client.clone());
        if gpu_nodes.get_opt(node).await.context("read the GpuNode")?.is_some_and(|found| !found.spec.gpus.is_empty()) {
            let patch = Patch::Merge(json!({"status": null}));
            return write::unless_gone(gpu_nodes.patch_status(node, &write::as_operator(), &patch)).await;
        }
        write::unless_gone(gpu_nodes.delete(node, &DeleteParams::default())).await
    }

    /// Lists the node's pods from the API server. The watch may lag, and stopping the keeper would break any share pod.
    async fn pods_on(&self, node: &str) -> anyhow::Result<Vec<Pod>> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        Ok(Api::<Pod>::all(self.client.clone()).list(&on_node).await.context("list the node's pods")?.items)
    }

    async fn write_keeper_condition(&self, node: &Key, verdict: Verdict) -> anyhow::Result<()> {
        let previous = self.index.lock().unwrap().gpu_node(node).and_then(|found| found.keeper_up_to_date.clone());
        let condition = verdict.into_condition(KEEPER_UP_TO_DATE, previous.as_slice(), Timestamp::now());
        self.apply_status(node, OPERATOR, json!({"conditions": [condition]})).await
    }

    /// A plugin that comes back overwrites this.
    async fn report_plugin_gone(&self, node: &Key) -> anyhow::Result<()> {
        let Some(gpu_node) = self.index.lock().unwrap().gpu_node(node).cloned() else { return Ok(()) };
        info!(node = node.name, "the node's device plugin has gone");
        let verdict = Verdict::no(
            NodeReadyReason::PluginGone,
            "The device plugin does not run or does not answer, so the GPUs' health is unknown, GPU containers cannot \
             restart, and memory is limited only for each process. Look at the node and at its pod of gpushare-plugin.",
        );
        let condition = verdict.into_condition(READY, gpu_node.ready.as_slice(), Timestamp::now());
        let summary = json!({"healthy": format!("?/{}", gpu_node.gpu_count)});
        self.apply_status(node, PLUGIN_GONE_MANAGER, json!({"conditions": [condition], "summary": summary})).await
    }

    async fn apply_status(&self, node: &Key, manager: &str, status: Value) -> anyhow::Result<()> {
        let patch = json!({"apiVersion": GpuNode::api_version(&()), "kind": GpuNode::kind(&()), "status": status});
        let (gpu_nodes, params) = (Api::<GpuNode>::all(self.client.clone()), PatchParams::apply(manager).force());
        write::unless_gone(gpu_nodes.patch_status(&node.name, &params, &Patch::Apply(patch))).await
    }

    /// Returns how long to leave the pod alone.
    async fn clear_gpu(&self, node: &str, affected: &AffectedPod) -> anyhow::Result<Duration> {
        let AffectedPod { pod: key, uid, gpu, cause, .. } = affected;
        let state = if *cause == Cause::Drain { "is being drained" } else { "stays failed" };
        let pods = Api::<Pod>::namespaced(self.no_retries.clone(), &key.namespace);
        let Some(pod) = pods.get_opt(&key.name).await.context("read the pod")? else { return Ok(REMINDER_INTERVAL) };
        let stays = |why| {
            let note = format!("{gpu} of {node} {state}. The pod is not evicted, because {why}.");
            self.warn_pod(&pod, EventReason::GpuEvictionSkipped, note)
        };
        match eviction::step(affected, &pod) {
            Step::Nothing => {}
            Step::Warn(why) => stays(why).await,
            Step::Evict => {
                let params = EvictParams { delete_options: Some(only(uid.clone())), ..EvictParams::default() };
                match pods.evict(&key.name, &params).await {
                    Err(error) if is_budget_refusal(&error) && *cause == Cause::Drain => {
                        stays("its PodDisruptionBudget allows no disruption now. It is evicted once that changes")
                            .await;
                        return Ok(DRAIN_RETRY_INTERVAL);
                    }
                    // By default a budget that is not met also protects pods that are not ready. These would never be.
                    Err(error) if is_budget_refusal(&error) && !is_ready(&pod) => {
                        self.delete_pod(key, uid.clone()).await?;
                    }
                    Err(error) if is_budget_refusal(&error) => {
                        stays("it is ready and its PodDisruptionBudget allows no disruption. Delete it to move it")
                            .await;
                        return Ok(EVICTION_RETRY_INTERVAL);
                    }
                    outcome => drop(outcome.context("evict the pod")?),
                }
                let note = format!("{gpu} of {node} {state}, so the pod is evicted for its controller to replace.");
                self.warn_pod(&pod, EventReason::GpuEvicted, note).await;
            }
        }
        Ok(REMINDER_INTERVAL)
    }

    async fn warn_pod(&self, pod: &Pod, reason: EventReason, note: String) {
        info!(namespace = pod.metadata.namespace, pod = pod.metadata.name, "{note}");
        let (type_, action) = (EventType::Warning, "ClearGpu".into());
        let event = Event { type_, reason: reason.to_string(), action, note: Some(note), secondary: None };
        if let Err(error) = self.recorder.publish(&event, &pod.object_ref(&())).await {
            warn!(%error, "cannot write the event {reason}");
        }
    }

    async fn delete_pod(&self, pod: &Key, uid: String) -> anyhow::Result<()> {
        write::unless_gone(Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).delete(&pod.name, &only(uid)))
            .await
    }
}

/// An overloaded API server answers with the same status.
fn is_budget_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 429 && status.message.contains("disruption budget"))
}

/// Spares a later pod of the same name.
fn only(uid: String) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(uid), resource_version: None })
}

/// `None` removes the label.
async fn set_keeper_label(client: &Client, node: &str, value: Option<&str>) -> anyhow::Result<()> {
    patch_labels(client, node, json!({KEEPER_LABEL: value})).await
}

/// A label whose value is null is removed.
pub async fn patch_labels(client: &Client, node: &str, labels: Value) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
    write::unless_gone(Api::<Node>::all(client.clone()).patch_metadata(node, &write::as_operator(), &patch)).await
}
