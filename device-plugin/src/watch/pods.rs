//! Watches the node's pods, and keeps the state's allocations current from them and from the kubelet's record.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{FutureExt, StreamExt};
use gpushare_api::pod;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::ListParams,
    runtime::{WatchStreamExt, reflector::store::Writer, watcher},
};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{API_START_TIMEOUT, allocations};
use crate::{
    pod_resources::{self, KubeletRecord},
    state::Plugin,
};

/// The kubelet has one low rate limit for all callers of its pod-resources API.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// Used while a GPU is held by a pod that the watch does not have, since no event will tell when it has gone.
const UNWATCHED_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// How long the watch may lag behind the kubelet's before a pod's admission asks the API server.
const CACHE_TIMEOUT: Duration = Duration::from_millis(200);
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

/// The node's pods, at least as new as the binding of the pod that the kubelet is admitting. That pod has a container
/// that asks for `amount` of `resource`. The API server is asked only if the cache cannot be shown to have the pod.
pub async fn at_admission(plugin: &Plugin, record: &KubeletRecord, resource: &str, amount: u32) -> Vec<Pod> {
    let cached = || plugin.pods.state().iter().map(|pod| Pod::clone(pod)).collect();
    let caught_up = async {
        while !has_pod_in_admission(&plugin.pods.state(), record, resource, amount) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(CACHE_TIMEOUT, caught_up).await.is_ok() {
        return cached();
    }
    list_uncached(plugin).await.inspect_err(|error| warn!("{error:#}")).unwrap_or_else(|_| cached())
}

/// The kubelet lists a pod before it admits it. So the cache has that pod if it has every listed one, and one of those
/// still lacks these devices. The second condition rules out an earlier pod of the same name.
fn has_pod_in_admission(cached: &[Arc<Pod>], record: &KubeletRecord, resource: &str, amount: u32) -> bool {
    let find = |entry| cached.iter().find(|pod| allocations::has_name(pod, entry));
    let Some(listed) = record.listed.iter().map(find).collect::<Option<Vec<_>>>() else { return false };
    listed.into_iter().filter(|pod| pod::is_unallocated(pod)).any(|pod| {
        let lacks_devices = |container| allocations::device_ids_of(record, pod, container, resource).is_none();
        pod::requests(pod, resource).any(|(container, asked)| asked == amount && lacks_devices(container))
    })
}

/// Keeps the state's allocations current. While the kubelet is down, they stay as they are.
pub async fn refresh_allocations(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    let _ = timeout(API_START_TIMEOUT, plugin.pods.wait_until_ready()).await;
    // The UIDs of the pods that the watch has shown, for as long as the kubelet remembers them.
    let mut seen = BTreeSet::new();
    loop {
        match pod_resources::read(&plugin.config).await {
            Ok(record) => {
                let all_known = refresh(&plugin, &record, &mut seen);
                sleep(MIN_REFRESH_INTERVAL).await;
                let interval = if all_known { MAX_REFRESH_INTERVAL } else { UNWATCHED_REFRESH_INTERVAL };
                let _ = timeout(interval, plugin.allocations_stale.notified()).await;
            }
            Err(error) => {
                warn!("{error:#}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Returns whether the watch has every pod that holds a GPU.
fn refresh(plugin: &Plugin, record: &KubeletRecord, seen: &mut BTreeSet<String>) -> bool {
    let pods_listed = plugin.pods.wait_until_ready().now_or_never().is_some();
    let pods = plugin.pods.state();
    let pods = || pods.iter().map(Arc::as_ref);
    seen.retain(|uid| record.checkpoint.entries().iter().any(|entry| entry.pod_uid == *uid));
    seen.extend(pods().filter_map(ResourceExt::uid));

    let whole_resource = &plugin.config.whole_resource;
    let mut listed = allocations::join(record, pods(), whole_resource);
    let unwatched = allocations::of_unwatched_pods(record, seen, &listed, whole_resource);
    let all_known = unwatched.is_empty();
    listed.extend(unwatched);
    let allocations = allocations::with_omitted(
        listed,
        plugin.state.borrow().allocations(),
        pods_listed.then_some(&Vec::from_iter(pods())),
    );
    let present: BTreeSet<_> = allocations.iter().map(|allocation| allocation.pod_uid.clone()).collect();
    plugin.state.send_if_modified(|state| {
        state.pod_events.retain(|uid, _| present.contains(uid));
        state.started_pods.retain(|uid| present.contains(uid));
        false
    });
    plugin.update(|state| &mut state.allocations, Some(allocations));
    plugin.update(|state| &mut state.pods_listed, pods_listed);
    all_known && pods_listed
}

#[cfg(test)]
mod tests {
    use gpushare_api::names::MEMORY_RESOURCE;
    use serde_json::json;

    use super::*;
    use crate::fixtures::{kubelet_record, listed_pod};

    fn bound(name: &str, gib: u32) -> Arc<Pod> {
        let containers = json!([{"name": "model", "resources": {"limits": {MEMORY_RESOURCE: gib.to_string()}}}]);
        let metadata = json!({"namespace": "team", "name": name, "uid": name});
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": containers}})).unwrap())
    }

    #[test]
    fn the_cache_is_used_only_if_it_has_the_pod_that_is_being_admitted() {
        let mut record = kubelet_record(&[("first", "model", MEMORY_RESOURCE, &["GPU-0::0"])]);
        let suffices = |cached: &[_], record: &_| has_pod_in_admission(cached, record, MEMORY_RESOURCE, 1);
        assert!(!suffices(&[bound("first", 1)], &record), "its only pod has devices already");
        assert!(!suffices(&[bound("first", 1), bound("second", 1)], &record), "the kubelet does not list the second");
        record.listed.push(listed_pod("second"));
        assert!(suffices(&[bound("first", 1), bound("second", 1)], &record));
        assert!(!suffices(&[bound("first", 1), bound("second", 2)], &record), "it asks for another amount");
        record.listed.push(listed_pod("third"));
        assert!(!suffices(&[bound("first", 1), bound("second", 1)], &record), "the request may be the third's");
    }
}
