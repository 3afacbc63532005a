//! Replaces a GpuNode's usage figures with its device plugin's present ones. In a large cluster the stored ones are
//! minutes old, and the GpuNode names the pod to ask.

use std::time::Duration;

use futures::future::join_all;
use gpushare_api::{
    GpuNode,
    node::{GPUS_PATH, Gpu, GpuNodeStatus, SlowUsage},
};
use tokio::time::timeout;

use crate::cluster::Cluster;

/// More than a screen shows. Each costs a request through the API server for every frame.
const MAX_NODES: usize = 25;
/// A firewall between the API server and the pods drops the request without an answer.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Refreshes the nodes that have a container of `namespace`, or of any. Returns a note if some figures stay old.
pub async fn refresh(cluster: &Cluster, nodes: &mut [GpuNode], namespace: Option<&str>) -> Option<String> {
    let is_shown = |status: &GpuNodeStatus| {
        status.gpus.iter().flat_map(|gpu| &gpu.tenants).any(|t| namespace.is_none_or(|name| name == t.namespace))
    };
    let statuses = nodes.iter_mut().filter_map(|node| node.status.as_mut()).filter(|status| is_shown(status));
    let mut slow: Vec<_> =
        statuses.filter_map(|status| Some((status.slow_usage.as_ref()?, &mut status.gpus))).collect();
    let answers = join_all(slow.iter().take(MAX_NODES).map(|(source, _)| ask(cluster, source))).await;

    let (asked, mut refreshed) = (answers.len(), 0);
    for ((_, gpus), live) in slow.iter_mut().zip(answers) {
        if let Some(live) = live {
            **gpus = live;
            refreshed += 1;
        }
    }
    let (source, _) = slow.first().filter(|_| refreshed < slow.len())?;
    let cure = if refreshed < asked {
        format!("Live ones need `get` on pods/proxy in {}, and the API server must reach the plugins", source.namespace)
    } else {
        "--node shows live ones".into()
    };
    let (old, seconds) = (slow.len() - refreshed, source.interval_seconds);
    Some(format!("The usage figures of {old} of these nodes are up to {seconds} s old. {cure}."))
}

async fn ask(cluster: &Cluster, SlowUsage { namespace, pod, port, .. }: &SlowUsage) -> Option<Vec<Gpu>> {
    timeout(TIMEOUT, cluster.get_from_pod(namespace, pod, *port, GPUS_PATH)).await.ok()?.ok()
}
