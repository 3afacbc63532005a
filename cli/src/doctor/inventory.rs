//! Gathers what teams run: the workloads that ask for GPUs, with their pods and refusals, and the quotas. It needs no
//! rights outside the namespace.

use std::{collections::HashSet, fmt::Debug};

use anyhow::Result;
use futures::future::join_all;
use gpushare_api::{mistake::concerns_gpus, workload::Workload};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{Event, ObjectReference, Pod, ResourceQuota},
    },
};
use kube::{
    Api, Resource,
    api::{DynamicObject, TypeMeta},
    core::GroupVersionKind,
    discovery,
};
use serde::de::DeserializeOwned;

use super::{
    family::{self, Family},
    target::Target,
};
use crate::cluster::{Cluster, ListError, Listed, all};

/// How many workloads of custom kinds are looked up, to see that they still exist.
const MAX_LOOKUPS: usize = 20;

#[derive(Default)]
pub struct Inventory {
    pub families: Vec<Family>,
    pub quotas: Vec<ResourceQuota>,
    /// The kinds that the user may not list, in the plural.
    pub forbidden: Vec<&'static str>,
}

impl Inventory {
    pub async fn gather(cluster: &Cluster, target: Option<&Target>) -> Result<Self> {
        let (deployments, stateful_sets, daemon_sets, replica_sets, jobs, cron_jobs, pods, events, quotas) = tokio::try_join!(
            workloads::<Deployment>(cluster, target),
            workloads::<StatefulSet>(cluster, target),
            workloads::<DaemonSet>(cluster, target),
            workloads::<ReplicaSet>(cluster, target),
            workloads::<Job>(cluster, target),
            workloads::<CronJob>(cluster, target),
            cluster.list_where(cluster.in_scope(), all(), |pod: &Pod| concerns_gpus(&pod.clone().into())),
            cluster.list_where(cluster.in_scope(), all().fields("type=Warning,involvedObject.kind!=Pod"), is_refusal),
            cluster.list(cluster.in_scope(), all()),
        )?;
        let mut inventory = Self::default();
        let workloads = [
            ("Deployments", deployments),
            ("StatefulSets", stateful_sets),
            ("DaemonSets", daemon_sets),
            ("ReplicaSets", replica_sets),
            ("Jobs", jobs),
            ("CronJobs", cron_jobs),
        ];
        let workloads = workloads.into_iter().flat_map(|(kinds, listed)| inventory.allowed(kinds, listed)).collect();
        let (pods, events) = (inventory.allowed("Pods", pods), inventory.allowed("Events", events));
        inventory.quotas = inventory.allowed("ResourceQuotas", quotas);
        inventory.families = family::group(workloads, pods, &without_deleted(cluster, events).await, target);
        Ok(inventory)
    }

    fn allowed<K>(&mut self, kinds: &'static str, listed: Listed<K>) -> Vec<K> {
        self.forbidden.extend(matches!(listed, Err(ListError::Forbidden)).then_some(kinds));
        listed.unwrap_or_default()
    }
}

/// For completion: the names of the workloads of a built-in kind that concern GPUs.
pub async fn names_of(cluster: &Cluster, kind: &str) -> Result<Vec<String>> {
    let listed = match kind {
        "Deployment" => workloads::<Deployment>(cluster, None).await,
        "StatefulSet" => workloads::<StatefulSet>(cluster, None).await,
        "DaemonSet" => workloads::<DaemonSet>(cluster, None).await,
        "ReplicaSet" => workloads::<ReplicaSet>(cluster, None).await,
        "Job" => workloads::<Job>(cluster, None).await,
        "CronJob" => workloads::<CronJob>(cluster, None).await,
        _ => workloads::<Pod>(cluster, None).await,
    };
    Ok(listed?.into_iter().flatten().filter_map(|workload| workload.metadata.name).collect())
}

/// The workloads of one kind that concern GPUs, and the target in any case.
async fn workloads<K>(cluster: &Cluster, target: Option<&Target>) -> Result<Listed<Workload>>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Into<Workload>,
{
    let keep = |object: &K| {
        target.is_some_and(|target| target.is(&K::kind(&()), object.meta().name.as_deref()))
            || concerns_gpus(&object.clone().into())
    };
    Ok(cluster.list_where(cluster.in_scope(), all(), keep).await?.map(|kept| kept.into_iter().map(K::into).collect()))
}

/// Kubernetes' controllers write FailedCreate. Others write FailedCreatePod, FailedToCreateWorkerPod and the like.
fn is_refusal(event: &Event) -> bool {
    let reason = event.reason.as_deref().unwrap_or_default();
    reason.contains("Fail") && reason.contains("Creat")
        || event.message.as_ref().is_some_and(|message| message.contains(super::trials::DENIED))
}

/// Leaves out the events of custom workloads that have been deleted. Built-in ones were listed, so they need no lookup.
async fn without_deleted(cluster: &Cluster, mut events: Vec<Event>) -> Vec<Event> {
    let mut seen = HashSet::new();
    let objects = events.iter().filter(|event| family::is_about_gpus(event)).map(|event| &event.involved_object);
    let custom = objects.filter(|object| {
        let [kind, version] = [&object.kind, &object.api_version].map(|text| text.as_deref().unwrap_or_default());
        !family::is_built_in(kind, version) && seen.insert(object.uid.clone())
    });
    let lookups =
        custom.take(MAX_LOOKUPS).map(async |object| is_deleted(cluster, object).await?.then(|| object.uid.clone()));
    let deleted: HashSet<_> = join_all(lookups).await.into_iter().flatten().collect();
    events.retain(|event| !deleted.contains(&event.involved_object.uid));
    events
}

/// `None` if that cannot be told, as when the user may not read the kind.
async fn is_deleted(cluster: &Cluster, object: &ObjectReference) -> Option<bool> {
    // Whoever wrote the event chose these words, and they go into a URL.
    let name = |text: &str| crate::cluster::name(text).ok();
    let api_version =
        object.api_version.clone().filter(|version| version.split('/').all(|part| name(part).is_some()))?;
    let (namespace, name) = (name(object.namespace.as_ref()?)?, name(object.name.as_ref()?)?);
    let kind = GroupVersionKind::try_from(TypeMeta { api_version, kind: object.kind.clone()? }).ok()?;
    let client = cluster.all_objects::<Pod>().into_client();
    let get = async {
        let (resource, _) = discovery::pinned_kind(&client, &kind).await?;
        Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &resource).get(&name).await
    };
    match cluster.ask(get).await.ok()? {
        Ok(found) => Some(found.metadata.uid != object.uid),
        Err(status) => (status.code == 404).then_some(true),
    }
}
