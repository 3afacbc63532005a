//! Gathers everything that `doctor` checks. Apart from lists, that is the answer to one dry-run creation of a share
//! pod.

use anyhow::{Result, anyhow, ensure};
use gpushare_api::{
    GpuNode, GpuShare,
    names::{COMPONENT_LABEL, ENABLED_LABEL, MEMORY_RESOURCE, SHARE_LABEL},
};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Event, Node, Pod},
    },
    jiff::Timestamp,
};
use kube::{ResourceExt, api::PostParams, core::Status};
use serde_json::json;

use crate::{
    cluster::{Cluster, ListError, Listed, all, named},
    pods,
};

const CHART: &str = "app.kubernetes.io/name=gpushare";

pub struct Facts {
    pub namespace: String,
    pub deployments: Listed<Deployment>,
    pub chart_pods: Listed<Pod>,
    /// The FailedCreate events of the chart's namespace.
    pub failed_creates: Vec<Event>,
    /// A share pod as the API server would have stored it.
    pub probe: Result<Pod, Status>,
    /// The nodes with the label gpushare.dev/enabled, whatever its value.
    pub nodes: Listed<Node>,
    pub gpu_nodes: Listed<GpuNode>,
    pub shares: Listed<GpuShare>,
    /// The Deployments whose pods join a share.
    pub workloads: Vec<Deployment>,
    pub target: Option<TargetPod>,
}

/// The pod that the command line names, with its warning events.
pub struct TargetPod {
    pub pod: Pod,
    pub events: Vec<Event>,
}

pub fn is_component(object: &impl ResourceExt, component: &str) -> bool {
    object.labels().get(COMPONENT_LABEL).is_some_and(|own| own == component)
}

/// The message of the newest event that `matches`.
pub fn latest(events: &[Event], matches: impl Fn(&Event) -> bool) -> Option<&str> {
    events.iter().filter(|event| matches(event)).max_by_key(|event| last_seen(event))?.message.as_deref()
}

/// An event of the API events.k8s.io has no `lastTimestamp`, and counts its repeats in a series.
fn last_seen(event: &Event) -> Option<Timestamp> {
    let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    repeated.or(event.event_time.as_ref()).map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0))
}

impl Facts {
    pub async fn gather(cluster: &Cluster, pod: Option<&str>) -> Result<Self> {
        let target = match pod {
            Some(name) => Some(target(cluster, name).await?),
            None => None,
        };
        let node = target.as_ref().and_then(|target| pods::node(&target.pod));
        let joins_a_share = |workload: &Deployment| {
            let labels = workload.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.labels.as_ref());
            pod.is_none() && labels.is_some_and(|labels| labels.contains_key(SHARE_LABEL))
        };
        let (deployments, chart_pods, probe, nodes, gpu_nodes, shares, workloads) = tokio::try_join!(
            cluster.list(cluster.all_objects::<Deployment>(), all().labels(CHART)),
            cluster.list(cluster.all_objects(), all().labels(CHART)),
            probe(cluster),
            cluster.list(cluster.all_objects(), if node.is_some() { named(node) } else { all().labels(ENABLED_LABEL) }),
            cluster.list(cluster.all_objects(), named(node)),
            cluster.list(cluster.in_scope(), all()),
            cluster.list_where(cluster.in_scope(), all(), joins_a_share),
        )?;
        let failed_creates = match deployments.iter().flatten().find_map(ResourceExt::namespace) {
            Some(namespace) => {
                cluster.list(cluster.in_namespace(&namespace), all().fields("reason=FailedCreate")).await?
            }
            None => Err(ListError::Forbidden),
        };
        Ok(Self {
            namespace: cluster.namespace().into(),
            deployments,
            chart_pods,
            failed_creates: failed_creates.unwrap_or_default(),
            probe,
            nodes,
            gpu_nodes,
            shares,
            workloads: workloads.unwrap_or_default(),
            target,
        })
    }

    /// Why the pods of one of the chart's parts were last refused.
    pub fn failed_create_of(&self, component: &str) -> Option<&str> {
        let owner = format!("gpushare-{component}");
        latest(&self.failed_creates, |event| event.involved_object.name.iter().any(|name| name.starts_with(&owner)))
    }

    /// For a test: a cluster of which nothing may be read.
    #[cfg(test)]
    pub fn none() -> Self {
        Self {
            namespace: "team".into(),
            deployments: Err(ListError::Forbidden),
            chart_pods: Err(ListError::Forbidden),
            failed_creates: Vec::new(),
            probe: Err(Status::failure("User \"u\" cannot create resource \"pods\"", "Forbidden")),
            nodes: Err(ListError::Forbidden),
            gpu_nodes: Err(ListError::Forbidden),
            shares: Err(ListError::Forbidden),
            workloads: Vec::new(),
            target: None,
        }
    }
}

async fn target(cluster: &Cluster, name: &str) -> Result<TargetPod> {
    let namespace = cluster.namespace();
    let pod: Pod =
        cluster.ask(cluster.in_namespace(namespace).get(name)).await?.map_err(|status| match status.code {
            404 => {
                anyhow!(
                    "the namespace {namespace} has no pod {name}: check -n, or leave the name out to check all else"
                )
            }
            _ => anyhow!(status.message),
        })?;
    let about_it = format!("type=Warning,involvedObject.uid={}", pod.uid().unwrap_or_default());
    let events = cluster.list(cluster.in_namespace(namespace), all().fields(&about_it)).await?.unwrap_or_default();
    Ok(TargetPod { pod, events })
}

/// Creates a share pod as a dry run, since only the API server can tell whether it reaches the webhook. The pod is made
/// to pass restricted Pod Security and quotas.
async fn probe(cluster: &Cluster) -> Result<Result<Pod, Status>> {
    let pod: Pod = serde_json::from_value(json!({
        "metadata": {"generateName": "gpushare-doctor-"},
        "spec": {
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "probe",
                "image": "never-pulled:1",
                "resources": {"limits": {"cpu": "100m", "memory": "128Mi", MEMORY_RESOURCE: "1"}},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    }))?;
    let (namespace, dry_run) = (cluster.namespace(), PostParams { dry_run: true, ..PostParams::default() });
    let answer = cluster.ask(cluster.in_namespace(namespace).create(&dry_run, &pod)).await?;
    ensure!(!answer.as_ref().is_err_and(|status| status.code == 404), "there is no namespace {namespace}: check -n");
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_event_is_found_whichever_api_wrote_it() {
        let at = |second: u32| format!("2026-01-01T00:00:0{second}.000000Z");
        let events = [
            json!({"message": "repeated", "eventTime": at(1), "series": {"lastObservedTime": at(4)}}),
            json!({"message": "core", "lastTimestamp": at(3)}),
            json!({"message": "once", "eventTime": at(2)}),
        ];
        let events: Vec<Event> = events.into_iter().map(|event| serde_json::from_value(event).unwrap()).collect();
        assert_eq!([0, 1, 2].map(|from| latest(&events[from..], |_| true).unwrap()), ["repeated", "core", "once"]);
    }
}
