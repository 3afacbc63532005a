//! Watches the node's pods, and joins them with the kubelet's record of devices into the state's allocations.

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
    allocation::device_ids,
    pod_resources,
    proto::pod_resources::PodResources,
    state::{ContainerAllocation, LimitSource, Plugin},
};

/// The kubelet has one low rate limit for all callers of its pod-resources API.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
const API_TIMEOUT: Duration = Duration::from_secs(5);

fn on_this_node(plugin: &Plugin) -> String {
    format!("spec.nodeName={}", plugin.config.node_name)
}

pub async fn watch(plugin: Arc<Plugin>, store: Writer<Pod>) {
    let config = watcher::Config::default().fields(&on_this_node(&plugin));
    let events = watcher(Api::<Pod>::all(plugin.client.clone()), config).default_backoff();
    let mut events = events.modify(|pod| pod.metadata.managed_fields = None).reflect(store).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(_) => plugin.allocations_stale.notify_one(),
            Err(error) => warn!("watching the node's pods: {error}"),
        }
    }
}

/// The node's pods as the API server has them now. A watch can lag behind the kubelet.
pub async fn list_uncached(plugin: &Plugin) -> anyhow::Result<Vec<Pod>> {
    let (api, selection) =
        (Api::<Pod>::all(plugin.client.clone()), ListParams::default().fields(&on_this_node(plugin)));
    Ok(timeout(API_TIMEOUT, api.list(&selection)).await?.context("listing the node's pods")?.items)
}

/// Keeps the state's allocations current. While the kubelet is down, they stay as they are.
pub async fn refresh_allocations(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    plugin.pods.wait_until_ready().await?;
    loop {
        match pod_resources::list(&plugin.config.pod_resources_socket).await {
            Ok(entries) => {
                let pods = plugin.pods.state();
                let pods = || pods.iter().map(Arc::as_ref);
                let listed = join(&entries, pods(), &plugin.config.whole_resource);
                let allocations = with_omitted(listed, plugin.state.borrow().allocations(), pods());
                let present: BTreeSet<_> = allocations.iter().map(|allocation| allocation.pod_uid.clone()).collect();
                plugin.state.send_if_modified(|state| {
                    state.pod_events.retain(|uid, _| present.contains(uid));
                    false
                });
                plugin.update(|state| &mut state.allocations, Some(allocations));
                sleep(MIN_REFRESH_INTERVAL).await;
                let _ = timeout(MAX_REFRESH_INTERVAL, plugin.allocations_stale.notified()).await;
            }
            Err(error) => {
                warn!("{error:#}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Keeps the allocations of running pods that the kubelet left out. A restarting kubelet answers before it has found
/// its pods again.
fn with_omitted<'a>(
    mut listed: Vec<ContainerAllocation>,
    before: &[ContainerAllocation],
    pods: impl Iterator<Item = &'a Pod>,
) -> Vec<ContainerAllocation> {
    let living = pods.filter(|pod| !pod::has_ended(pod)).filter_map(|pod| pod.metadata.uid.as_ref());
    let omitted: BTreeSet<_> =
        living.filter(|uid| listed.iter().all(|allocation| allocation.pod_uid != **uid)).collect();
    listed.extend(before.iter().filter(|allocation| omitted.contains(&allocation.pod_uid)).cloned());
    listed.sort_by(|a, b| (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container)));
    listed
}

/// The kubelet names pods without their UIDs and may list finished ones, so an entry counts only if a pod of that name
/// has not finished and asks for exactly that amount.
pub fn join<'a>(
    entries: &[PodResources],
    pods: impl Iterator<Item = &'a Pod>,
    whole_resource: &str,
) -> Vec<ContainerAllocation> {
    let mut allocations = Vec::new();
    for pod in pods.filter(|pod| !pod::has_ended(pod)) {
        let names = (pod.metadata.namespace.as_deref(), pod.metadata.name.as_deref());
        let listed = || entries.iter().filter(|entry| (Some(&*entry.namespace), Some(&*entry.name)) == names);
        // Pods from before the resource was renamed still hold their GPUs.
        for resource in BTreeSet::from([MEMORY_RESOURCE, WHOLE_RESOURCE, whole_resource]) {
            for (container, amount) in pod::requests(pod, resource) {
                let runs = listed().flat_map(|entry| &entry.containers).filter(|run| run.name == container.name);
                let mut candidates = runs.map(|run| {
                    let devices = run.devices.iter().filter(|devices| devices.resource_name == resource);
                    devices.flat_map(|devices| devices.device_ids.clone()).collect::<Vec<_>>()
                });
                let Some(ids) = candidates.find(|ids| ids.len() == amount as usize) else { continue };
                for (gpu, units) in device_ids::count_by_gpu(&ids) {
                    allocations.push(allocation(pod, container, gpu, (resource == MEMORY_RESOURCE).then_some(units)));
                }
            }
        }
    }
    allocations
}

fn allocation(pod: &Pod, container: &Container, gpu: &str, gib: Option<u32>) -> ContainerAllocation {
    let share = Record::of(pod).and_then(|record| record.share);
    let spec = share.as_ref().map(|share| &share.spec);
    let statuses = pod.status.iter().flat_map(|s| s.init_container_statuses.iter().chain(&s.container_statuses));
    let status = statuses.flatten().find(|status| status.name == container.name);
    ContainerAllocation {
        gpu: gpu.into(),
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        pod_uid: pod.uid().unwrap_or_default(),
        container: container.name.clone(),
        container_id: status.and_then(|status| Some(status.container_id.as_ref()?.split_once("://")?.1.to_owned())),
        gib,
        compute_limit: compute_limit(pod, container, spec.and_then(|spec| spec.requested_compute_limit())),
        memory_per_process: spec.and_then(|spec| Some(spec.memory_per_process.as_ref()?.to_string())),
        low_priority: spec.is_some_and(|spec| spec.compute_priority == Some(ComputePriority::Low)),
        share: share.map(|share| share.name),
    }
}

fn compute_limit(pod: &Pod, container: &Container, requested: Option<u32>) -> LimitSource {
    let Some(variable) = pod::variable(container, COMPUTE_LIMIT_ENV) else { return LimitSource::Default };
    let is_annotation = pod::reads_compute_limit_annotation(variable);
    let text = if is_annotation { pod.annotations().get(COMPUTE_LIMIT_ANNOTATION) } else { variable.value.as_ref() };
    let percent = text.and_then(|text| text.parse().ok()).filter(|percent| *percent > 0).map(|p: u32| p.min(NO_LIMIT));
    match (requested, percent) {
        (Some(requested), Some(percent)) if is_annotation || percent == requested => {
            LimitSource::Share { requested, percent }
        }
        _ => LimitSource::Container(percent),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::proto::pod_resources::{ContainerDevices, ContainerResources};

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

    fn joined(pod: &Pod) -> Vec<ContainerAllocation> {
        let devices = (0..2).map(|n| ContainerDevices {
            resource_name: MEMORY_RESOURCE.into(),
            device_ids: vec![device_ids::unit("GPU-0", n)],
        });
        let containers = vec![ContainerResources { name: "model".into(), devices: devices.collect() }];
        join(&[PodResources { name: "a".into(), namespace: "team".into(), containers }], [pod].into_iter(), "whole")
    }

    #[test]
    fn an_allocation_has_the_kubelets_gpu_and_the_pods_settings() {
        let expected = ContainerAllocation {
            pod_uid: "u1".into(),
            container_id: Some("c1".into()),
            share: Some("s".into()),
            compute_limit: LimitSource::Container(Some(25)),
            memory_per_process: Some("1Gi".into()),
            ..crate::fixtures::allocation("a", Some(2))
        };
        assert_eq!(joined(&pod(2, "Running")), [expected]);
    }

    #[test]
    fn the_compute_limit_is_read_as_the_kubelet_resolves_it() {
        let metadata = json!({"annotations": {COMPUTE_LIMIT_ANNOTATION: "27"}});
        let pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let field = json!({"fieldRef": {"fieldPath": pod::compute_limit_field_path()}});
        for (mut variable, expected) in [
            (json!({"valueFrom": field}), LimitSource::Share { requested: 43, percent: 27 }),
            (json!({"value": "43"}), LimitSource::Share { requested: 43, percent: 43 }),
            (json!({"value": "60"}), LimitSource::Container(Some(60))),
            (json!({"value": "27.9"}), LimitSource::Container(None)),
            (json!({"valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}), LimitSource::Container(None)),
        ] {
            variable["name"] = COMPUTE_LIMIT_ENV.into();
            let container = serde_json::from_value(json!({"name": "model", "env": [variable]})).unwrap();
            assert_eq!(compute_limit(&pod, &container, Some(43)), expected);
        }
    }

    #[test]
    fn a_living_pod_that_the_kubelet_omits_keeps_its_allocation() {
        let before = joined(&pod(2, "Running"));
        assert_eq!(with_omitted(vec![], &before, [&pod(2, "Running")].into_iter()), before);
        assert_eq!(with_omitted(vec![], &before, [&pod(2, "Failed")].into_iter()), []);
    }

    #[test]
    fn a_finished_pod_or_one_of_the_same_name_and_another_size_holds_nothing() {
        assert_eq!(joined(&pod(2, "Succeeded")), []);
        assert_eq!(joined(&pod(3, "Pending")), []);
    }
}
