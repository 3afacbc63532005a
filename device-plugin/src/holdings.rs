//! Who holds which GPU: the kubelet's record, joined with the node's pods.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use futures::StreamExt;
use gpushare_api::{
    compute_limit::NO_LIMIT,
    names::{COMPUTE_LIMIT_ANNOTATION, COMPUTE_LIMIT_ENV, MEMORY_RESOURCE, WHOLE_RESOURCE},
    pod,
    record::Record,
    share::ComputePriority,
};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{
    Api, ResourceExt,
    api::ListParams,
    runtime::{WatchStreamExt, reflector::store::Writer, watcher},
};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{
    allocation::{compute_limit::Source, ids},
    kubelet::{self, records::PodEntry},
    state::{Holding, Plugin},
};

/// The kubelet has one small budget of requests for all of its callers.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
const LONGEST_GAP: Duration = Duration::from_secs(10);
const API_PATIENCE: Duration = Duration::from_secs(5);

fn on_this_node(plugin: &Plugin) -> String {
    format!("spec.nodeName={}", plugin.config.node_name)
}

pub async fn watch_pods(plugin: Arc<Plugin>, store: Writer<Pod>) {
    let config = watcher::Config::default().fields(&on_this_node(&plugin));
    let events = watcher(Api::<Pod>::all(plugin.client.clone()), config).default_backoff();
    let mut events = events.modify(|pod| pod.metadata.managed_fields = None).reflect(store).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(_) => plugin.holdings_stale.notify_one(),
            Err(error) => warn!("watching the node's pods: {error}"),
        }
    }
}

/// The node's pods as the API server has them now. A watch can lag behind the kubelet.
pub async fn live_pods(plugin: &Plugin) -> anyhow::Result<Vec<Pod>> {
    let (api, selection) =
        (Api::<Pod>::all(plugin.client.clone()), ListParams::default().fields(&on_this_node(plugin)));
    Ok(timeout(API_PATIENCE, api.list(&selection)).await?.context("listing the node's pods")?.items)
}

/// Keeps the state's holdings current. While the kubelet is away, the last ones stand.
pub async fn follow(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    plugin.pods.wait_until_ready().await?;
    loop {
        match kubelet::records::list(&plugin.config.pod_resources_socket).await {
            Ok(entries) => {
                let pods = plugin.pods.state();
                let pods = || pods.iter().map(Arc::as_ref);
                let listed = join(&entries, pods(), &plugin.config.whole_resource);
                let holdings = with_omitted(listed, plugin.state.borrow().holdings(), pods());
                let present: BTreeSet<_> = holdings.iter().map(|holding| holding.pod_uid.clone()).collect();
                plugin.state.send_if_modified(|state| {
                    state.history.retain(|uid, _| present.contains(uid));
                    false
                });
                plugin.update(|state| &mut state.holdings, Some(holdings));
                sleep(SHORTEST_GAP).await;
                let _ = timeout(LONGEST_GAP, plugin.holdings_stale.notified()).await;
            }
            Err(error) => {
                warn!("{error:#}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// A starting kubelet answers before it has found its pods again. A pod holds its GPU until it has ended or is gone.
fn with_omitted<'a>(mut listed: Vec<Holding>, before: &[Holding], pods: impl Iterator<Item = &'a Pod>) -> Vec<Holding> {
    let living = pods.filter(|pod| !pod::has_ended(pod)).filter_map(|pod| pod.metadata.uid.as_ref());
    let omitted: BTreeSet<_> = living.filter(|uid| listed.iter().all(|holding| holding.pod_uid != **uid)).collect();
    listed.extend(before.iter().filter(|holding| omitted.contains(&holding.pod_uid)).cloned());
    listed.sort_by(|a, b| (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container)));
    listed
}

/// The kubelet names pods without their UIDs and may list ended ones, so an entry counts only if a pod of that name
/// has not ended and asks for just that much.
pub fn join<'a>(entries: &[PodEntry], pods: impl Iterator<Item = &'a Pod>, whole_resource: &str) -> Vec<Holding> {
    let mut holdings = Vec::new();
    for pod in pods.filter(|pod| !pod::has_ended(pod)) {
        let names = (pod.metadata.namespace.as_deref(), pod.metadata.name.as_deref());
        let listed = || entries.iter().filter(|entry| (Some(&*entry.namespace), Some(&*entry.name)) == names);
        // Pods from before the resource was renamed still hold their GPUs.
        for resource in BTreeSet::from([MEMORY_RESOURCE, WHOLE_RESOURCE, whole_resource]) {
            for (container, amount) in pod::requests(pod, resource) {
                let runs = listed().flat_map(|entry| &entry.containers).filter(|run| run.name == container.name);
                let mut candidates = runs.map(|run| {
                    let devices = run.devices.iter().filter(|devices| devices.resource == resource);
                    devices.flat_map(|devices| devices.ids.clone()).collect::<Vec<_>>()
                });
                let Some(ids) = candidates.find(|ids| ids.len() == amount as usize) else { continue };
                for (gpu, units) in ids::count_by_gpu(&ids) {
                    holdings.push(holding(pod, container, gpu, (resource == MEMORY_RESOURCE).then_some(units)));
                }
            }
        }
    }
    holdings
}

fn holding(pod: &Pod, container: &Container, gpu: &str, gib: Option<u32>) -> Holding {
    let share = Record::of(pod).and_then(|record| record.share);
    let spec = share.as_ref().map(|share| &share.spec);
    let statuses = pod.status.iter().flat_map(|s| s.init_container_statuses.iter().chain(&s.container_statuses));
    let status = statuses.flatten().find(|status| status.name == container.name);
    Holding {
        gpu: gpu.into(),
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        pod_uid: pod.uid().unwrap_or_default(),
        container: container.name.clone(),
        container_id: status.and_then(|status| Some(status.container_id.as_ref()?.split_once("://")?.1.to_owned())),
        gib,
        compute_limit: compute_limit(pod, container, spec.and_then(|spec| spec.requested_compute_limit())),
        process_limit: spec.and_then(|spec| Some(spec.memory_per_process.as_ref()?.to_string())),
        low_priority: spec.is_some_and(|spec| spec.compute_priority == Some(ComputePriority::Low)),
        share: share.map(|share| share.name),
    }
}

fn compute_limit(pod: &Pod, container: &Container, requested: Option<u32>) -> Source {
    let Some(variable) = pod::variable(container, COMPUTE_LIMIT_ENV) else { return Source::Default };
    let is_annotation = pod::reads_compute_limit_annotation(variable);
    let text = if is_annotation { pod.annotations().get(COMPUTE_LIMIT_ANNOTATION) } else { variable.value.as_ref() };
    let percent = text.and_then(|text| text.parse().ok()).filter(|percent| *percent > 0).map(|p: u32| p.min(NO_LIMIT));
    match (requested, percent) {
        (Some(requested), Some(percent)) if is_annotation || percent == requested => {
            Source::Share { requested, percent }
        }
        _ => Source::Container(percent),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubelet::records::{ContainerEntry, DeviceEntry};

    fn pod(gib: u32, phase: &str) -> Pod {
        serde_json::from_value(json!({
            "metadata": {"namespace": "team", "name": "a", "uid": "u1", "annotations": {
                "gpushare.dev/admitted": r#"{"share":{"name":"s","spec":{"memory":"2Gi","memoryPerProcess":"1Gi"}}}"#}},
            "spec": {"containers": [{
                "name": "model",
                "env": [{"name": COMPUTE_LIMIT_ENV, "value": "25"}],
                "resources": {"limits": {MEMORY_RESOURCE: gib.to_string()}}}]},
            "status": {"phase": phase, "containerStatuses": [{"name": "model", "containerID": "containerd://c1",
                "image": "", "imageID": "", "ready": true, "restartCount": 0}]},
        }))
        .unwrap()
    }

    fn joined(pod: &Pod) -> Vec<Holding> {
        let devices =
            (0..2).map(|n| DeviceEntry { resource: MEMORY_RESOURCE.into(), ids: vec![ids::unit("GPU-0", n)] });
        let containers = vec![ContainerEntry { name: "model".into(), devices: devices.collect() }];
        join(&[PodEntry { name: "a".into(), namespace: "team".into(), containers }], [pod].into_iter(), "whole")
    }

    #[test]
    fn a_holding_has_the_kubelets_gpu_and_the_pods_settings() {
        let expected = Holding {
            pod_uid: "u1".into(),
            container_id: Some("c1".into()),
            share: Some("s".into()),
            compute_limit: Source::Container(Some(25)),
            process_limit: Some("1Gi".into()),
            ..crate::fixtures::holding("a", Some(2))
        };
        assert_eq!(joined(&pod(2, "Running")), [expected]);
    }

    #[test]
    fn the_compute_limit_is_read_as_the_kubelet_resolves_it() {
        let metadata = json!({"annotations": {COMPUTE_LIMIT_ANNOTATION: "27"}});
        let pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let field = json!({"fieldRef": {"fieldPath": pod::compute_limit_field_path()}});
        for (mut variable, expected) in [
            (json!({"valueFrom": field}), Source::Share { requested: 43, percent: 27 }),
            (json!({"value": "43"}), Source::Share { requested: 43, percent: 43 }),
            (json!({"value": "60"}), Source::Container(Some(60))),
            (json!({"value": "27.9"}), Source::Container(None)),
            (json!({"valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}), Source::Container(None)),
        ] {
            variable["name"] = COMPUTE_LIMIT_ENV.into();
            let container = serde_json::from_value(json!({"name": "model", "env": [variable]})).unwrap();
            assert_eq!(compute_limit(&pod, &container, Some(43)), expected);
        }
    }

    #[test]
    fn a_living_pod_that_the_kubelet_omits_keeps_its_holding() {
        let before = joined(&pod(2, "Running"));
        assert_eq!(with_omitted(vec![], &before, [&pod(2, "Running")].into_iter()), before);
        assert_eq!(with_omitted(vec![], &before, [&pod(2, "Failed")].into_iter()), []);
    }

    #[test]
    fn an_ended_pod_or_a_namesake_of_another_size_holds_nothing() {
        assert_eq!(joined(&pod(2, "Succeeded")), []);
        assert_eq!(joined(&pod(3, "Pending")), []);
    }
}
