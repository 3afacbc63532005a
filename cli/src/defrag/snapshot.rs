//! Reads the cluster into the state that the scheduler extender has, with the settings that the extender was given.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{HashMap, HashSet},
    fmt::Debug,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use gpushare_api::{
    GpuNode, GpuShare,
    key::Key,
    names::{COMPONENT_LABEL, MAX_ISOLATED_GPUS_LABEL},
    record::Record,
};
use gpushare_placement::{
    cluster::{ClusterState, PlacementSettings},
    defrag::{Planner, advice, movable::Obstacle},
    pod_info::{NOMINATION_TIMEOUT, PodInfo},
    preemption::Budgets,
};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Namespace, Node, Pod, ResourceQuota},
        policy::v1::PodDisruptionBudget,
    },
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use crate::{
    cluster::{Cluster, ListError, all},
    pods,
};

/// A few seconds.
const MAX_STEPS: usize = 10_000_000;

pub struct Snapshot {
    pub cluster: ClusterState,
    budgets: Budgets,
    /// The highest priority first, and then the oldest.
    waiting: Vec<WaitingPod>,
    /// The pods whose share is no longer what they were admitted to.
    outdated: HashSet<Key>,
    /// False for the scheduler of release 0.1.
    pub can_hold_gpus: bool,
}

/// A pod for which gpushare's scheduler has found no node.
pub struct WaitingPod {
    pub pod: Arc<PodInfo>,
    /// The node that its scheduling reason names.
    advised_node: Option<String>,
}

/// The extender's command line.
#[derive(Parser)]
struct ExtenderArguments {
    #[command(flatten)]
    settings: PlacementSettings,
}

impl Snapshot {
    pub async fn gather(cluster: &Cluster) -> Result<Self> {
        let scheduler = scheduler(cluster).await?;
        let mut state = ClusterState::new(settings(&scheduler)?);
        let (mut budgets, mut shares, mut outdated, mut refused) =
            (Budgets::default(), HashMap::new(), HashSet::new(), Vec::new());
        let limiting = || all().labels(MAX_ISOLATED_GPUS_LABEL);
        each(cluster, all(), |key, node: &Node| state.set_node(&key.name, Some(node))).await?;
        each(cluster, limiting(), |key, namespace: &Namespace| state.set_namespace(&key.name, Some(namespace))).await?;
        each(cluster, limiting(), |key, quota: &ResourceQuota| state.set_quota(&key, Some(quota))).await?;
        each(cluster, all(), |key, budget: &PodDisruptionBudget| budgets.set(&key, Some(budget))).await?;
        each(cluster, all(), |key, share: &GpuShare| drop(shares.insert(key, share.spec.clone()))).await?;
        each(cluster, all(), |key, node: &GpuNode| state.set_gpu_node(&key.name, Some(node))).await?;
        let add_pod = |key: Key, pod: &Pod| {
            state.set_pod(&key, Some(pod));
            if state.pod(&key).is_some_and(|pod| has_abandoned_hold(pod)) {
                state.set_nomination_expired(&key, true);
            }
            if let Some(reason) = pods::waiting_state(pod).filter(|state| state.reason == "Unschedulable")
                && pods::scheduler(pod) == pods::SCHEDULER
            {
                refused.push((pod.creation_timestamp(), key.clone(), advice::node_in(&reason.message).map(Into::into)));
            }
            let admitted = Record::of(pod).and_then(|record| record.share);
            if admitted.is_some_and(|share| shares.get(&Key::new(&key.namespace, share.name)) != Some(&share.spec)) {
                outdated.insert(key);
            }
        };
        each(cluster, all().fields("status.phase!=Succeeded,status.phase!=Failed"), add_pod).await?;
        refused.sort();
        let waiting = refused.into_iter().filter_map(|(_, key, advised_node)| {
            Some(WaitingPod { pod: state.pod(&key).filter(|pod| !pod.terminating)?.clone(), advised_node })
        });
        let mut waiting: Vec<_> = waiting.collect();
        waiting.sort_by_key(|waiting| Reverse(waiting.pod.request.priority));
        let is_0_1 = scheduler.labels().get("app.kubernetes.io/version").is_some_and(|own| own.starts_with("0.1."));
        Ok(Self { cluster: state, budgets, waiting, outdated, can_hold_gpus: !is_0_1 })
    }

    pub fn waiting(&self, namespace: Option<&str>, name: Option<&str>) -> impl Iterator<Item = &WaitingPod> {
        self.waiting.iter().filter(move |WaitingPod { pod, .. }| {
            namespace.is_none_or(|wanted| pod.key.namespace == wanted)
                && name.is_none_or(|wanted| pod.key.name == wanted)
        })
    }

    /// The nodes that are known to suit the pod apart from GPUs, sorted.
    pub fn nodes_for(&self, waiting: &WaitingPod) -> Vec<String> {
        let suits = |node: &&String| {
            waiting.advised_node.as_ref() == Some(*node)
                || self.cluster.hosts().has_room(&waiting.pod, node, <_>::default())
        };
        let mut nodes: Vec<_> = self.cluster.nodes().filter(suits).cloned().collect();
        nodes.sort_unstable();
        nodes
    }

    /// Runs `search` with a planner that moves only pods for which `may_move` is true.
    pub fn with_planner<T>(&self, may_move: impl Fn(&PodInfo) -> bool, search: impl FnOnce(Planner) -> T) -> T {
        let obstacle = |pod: &PodInfo| match may_move(pod) {
            true => self.outdated.contains(&pod.key).then_some(Obstacle::ShareChanged),
            false => Some(Obstacle::NotInPlan),
        };
        search(Planner { cluster: &self.cluster, budgets: &self.budgets, obstacle: &obstacle, max_steps: MAX_STEPS })
    }
}

/// An `--apply` that was killed leaves its annotation behind.
fn has_abandoned_hold(pod: &PodInfo) -> bool {
    let renewed = pod.held_gpus.as_ref().and_then(|held| held.renewed.parse::<Timestamp>().ok());
    renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed).unsigned_abs() > NOMINATION_TIMEOUT)
}

/// Calls `visit` with each object of the cluster, and keeps none of them.
async fn each<K>(cluster: &Cluster, which: ListParams, visit: impl FnMut(Key, &K)) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let visit = RefCell::new(visit);
    let keep = |object: &K| {
        visit.borrow_mut()(Key::of(object.meta()), object);
        false
    };
    let kind = K::plural(&());
    cluster.list_where(cluster.all_objects(), which, keep).await?.map(drop).map_err(|error| match error {
        ListError::Forbidden => {
            anyhow!("you may not list the cluster's {kind}: ask a cluster administrator to run this")
        }
        ListError::NoSuchKind => anyhow!("the cluster has no {kind}: install gpushare's chart"),
    })
}

async fn scheduler(cluster: &Cluster) -> Result<Deployment> {
    let (which, mut found) = (format!("app.kubernetes.io/name=gpushare,{COMPONENT_LABEL}=scheduler"), None);
    each(cluster, all().labels(&which), |_, deployment: &Deployment| found = Some(deployment.clone())).await?;
    found.context("gpushare's scheduler is not installed, and defrag needs it: set the chart's scheduler.enabled=true")
}

fn settings(scheduler: &Deployment) -> Result<PlacementSettings> {
    let containers = scheduler.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|spec| &spec.containers);
    let arguments = containers.filter(|container| container.name == "placement").flat_map(|c| c.args.iter().flatten());
    let is_setting =
        |word: &&str| ["--whole-gpu-resource=", "--max-isolated-gpus="].iter().any(|f| word.starts_with(f));
    let words = ["placement"].into_iter().chain(arguments.map(String::as_str).filter(is_setting));
    Ok(ExtenderArguments::try_parse_from(words).context("cannot read the arguments of gpushare's scheduler")?.settings)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_settings_are_those_of_the_running_extender() {
        let args = ["--whole-gpu-resource=nvidia.com/gpu", "--of-a-later-release=1", "--max-isolated-gpus=2"];
        let template = json!({"spec": {"containers": [{"name": "placement", "args": args}]}});
        let read = settings(&from_value(json!({"spec": {"selector": {}, "template": template}})).unwrap()).unwrap();
        assert_eq!((read.whole_gpu_resource.as_str(), read.max_isolated_gpus), ("nvidia.com/gpu", Some(2)));
    }
}
