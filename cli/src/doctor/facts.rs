//! Gathers everything that `doctor` checks: lists, the answers to dry runs, and the ends of some logs.

use anyhow::{Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use gpushare_api::{
    GpuNode, GpuShare,
    key::Key,
    names::{COMPONENT_LABEL, ENABLED_LABEL},
    pod,
};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Event, Node, Pod},
    },
    jiff::Timestamp,
};
use kube::{ResourceExt, core::Status};

use super::{
    family::Family,
    inventory::Inventory,
    target::{Target, built_in_kind},
    trials::{self, Resources},
};
use crate::{
    cluster::{Cluster, ListError, Listed, all, named},
    out_of_memory::{self, OutOfMemory},
    pods,
};

/// How many of a named workload's pods are checked one by one.
const MAX_TARGET_PODS: usize = 3;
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
    /// By namespace and name.
    pub shares: Listed<GpuShare>,
    /// With a target, it has only the target's family.
    pub inventory: Inventory,
    pub resources: Resources,
    /// By pod.
    pub out_of_memory: Vec<OutOfMemory>,
    pub target: Option<Target>,
    pub target_pods: Vec<TargetPod>,
}

/// A pod that the command line names, or one of the workload that it names, with its warning events.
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
pub fn last_seen(event: &Event) -> Option<Timestamp> {
    let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    repeated.or(event.event_time.as_ref()).map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0))
}

impl Facts {
    pub async fn gather(cluster: &Cluster, target: Option<Target>) -> Result<Self> {
        let mut inventory = match &target {
            Some(target) if target.is_pod() => named_pod(cluster, &target.name).await?,
            Some(target) => named_workload(cluster, target).await?,
            None => Inventory::gather(cluster, None).await?,
        };
        let target_pods = match (&target, &inventory.families[..]) {
            (Some(_), [family]) => target_pods(cluster, family).await?,
            _ => Vec::new(),
        };
        let is_pod = target.as_ref().is_some_and(Target::is_pod);
        let node = target_pods.first().filter(|_| is_pod).and_then(|target| pods::node(&target.pod));
        let (deployments, chart_pods, probe, nodes, gpu_nodes, mut shares) = tokio::try_join!(
            cluster.list(cluster.all_objects::<Deployment>(), all().labels(CHART)),
            cluster.list(cluster.all_objects(), all().labels(CHART)),
            trials::share_pod(cluster),
            cluster.list(cluster.all_objects(), if node.is_some() { named(node) } else { all().labels(ENABLED_LABEL) }),
            cluster.list(cluster.all_objects(), named(node)),
            cluster.list(cluster.in_scope::<GpuShare>(), all()),
        )?;
        let namespace = cluster.namespace();
        ensure!(!probe.as_ref().is_err_and(|status| status.code == 404), "there is no namespace {namespace}: check -n");
        shares.iter_mut().for_each(|shares| shares.sort_by_cached_key(|share| Key::of(&share.metadata)));

        let mut resources = Resources::default();
        let no_answer = ["failed calling webhook", "cannot create resource"];
        if !probe.as_ref().is_err_and(|status| no_answer.iter().any(|words| status.message.contains(words))) {
            resources = trials::resources(cluster, &inventory.families).await?;
            trials::foresee_refusals(cluster, &mut inventory.families).await;
        }
        let all_pods = inventory.families.iter().flat_map(|family| &family.pods);
        let out_of_memory = out_of_memory::find(cluster, all_pods, target.is_some()).await;
        let failed_creates = match deployments.iter().flatten().find_map(ResourceExt::namespace) {
            Some(namespace) => {
                cluster.list(cluster.in_namespace(&namespace), all().fields("reason=FailedCreate")).await?
            }
            None => Err(ListError::Forbidden),
        };
        Ok(Self {
            namespace: namespace.into(),
            deployments,
            chart_pods,
            failed_creates: failed_creates.unwrap_or_default(),
            probe,
            nodes,
            gpu_nodes,
            shares,
            inventory,
            resources,
            out_of_memory,
            target,
            target_pods,
        })
    }

    pub fn shares_in(&self, namespace: &str) -> &[GpuShare] {
        let shares = self.shares.as_deref().unwrap_or_default();
        equal_range(shares, |share| share.metadata.namespace.as_deref().unwrap_or_default(), namespace)
    }

    pub fn share(&self, namespace: &str, name: &str) -> Option<&GpuShare> {
        equal_range(self.shares_in(namespace), |share| share.metadata.name.as_deref().unwrap_or_default(), name).first()
    }

    pub fn out_of_memory_in(&self, pod: &Key) -> &[OutOfMemory] {
        equal_range(&self.out_of_memory, |failure| &failure.pod, pod)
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
            inventory: Inventory::default(),
            resources: Resources::default(),
            out_of_memory: Vec::new(),
            target: None,
            target_pods: Vec::new(),
        }
    }
}

/// The items that have `wanted` as their key, in a list that is sorted by it.
fn equal_range<'a, T, K: Ord + ?Sized>(items: &'a [T], key: impl Fn(&T) -> &K, wanted: &K) -> &'a [T] {
    &items[items.partition_point(|item| key(item) < wanted)..items.partition_point(|item| key(item) <= wanted)]
}

async fn named_pod(cluster: &Cluster, name: &str) -> Result<Inventory> {
    let namespace = cluster.namespace();
    let pod = cluster.ask(cluster.in_namespace(namespace).get(name)).await?.map_err(|status| match status.code {
        404 => anyhow!(
            "the namespace {namespace} has no pod {name}: check -n, write a workload as deploy/{name}, or leave the name \
             out to check all else"
        ),
        _ => anyhow!(status.message),
    })?;
    Ok(Inventory { families: vec![Family::of_pod(pod)], ..Inventory::default() })
}

async fn named_workload(cluster: &Cluster, target: &Target) -> Result<Inventory> {
    let (namespace, Target { kind, name }) = (cluster.namespace(), target);
    let mut inventory = Inventory::gather(cluster, Some(target)).await?;
    inventory.families.retain(|family| target.is(&family.root.kind, Some(family.name())));
    inventory.families.truncate(1);
    match built_in_kind(kind) {
        _ if !inventory.families.is_empty() => Ok(inventory),
        _ if inventory.forbidden.contains(&format!("{kind}s").as_str()) => {
            bail!("you may not list the {kind}s of the namespace {namespace}: pass -n with one that you may view")
        }
        Some(_) => bail!("the namespace {namespace} has no {kind} {name}: check -n, or leave it out to check all else"),
        None => bail!(
            "no GPU pod or refused pod in the namespace {namespace} belongs to a {kind} {name}: name its pod, deploy, sts, \
             ds, rs, job or cronjob, or leave it out to check all else"
        ),
    }
}

/// The family's pods that say the most: those in trouble, then the newest.
async fn target_pods(cluster: &Cluster, family: &Family) -> Result<Vec<TargetPod>> {
    let mut chosen: Vec<_> = family.pods.iter().filter(|pod| family.root.is_pod() || pods::asks_for_gpu(pod)).collect();
    // Finished pods matter only if they are all that there is, and then only the last.
    if chosen.iter().all(|pod| pod::has_ended(pod)) {
        chosen.truncate(1);
    } else {
        chosen.retain(|pod| !pod::has_ended(pod));
    }
    chosen.sort_by_key(|pod| (pods::waiting_state(pod).is_none(), !out_of_memory::has_failed_container(pod)));
    try_join_all(chosen.into_iter().take(MAX_TARGET_PODS).map(async |pod| {
        let about_it = format!("type=Warning,involvedObject.uid={}", pod.uid().unwrap_or_default());
        let events = cluster.list(cluster.in_namespace(family.namespace()), all().fields(&about_it)).await?;
        Ok(TargetPod { pod: pod.clone(), events: events.unwrap_or_default() })
    }))
    .await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
