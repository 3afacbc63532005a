//! Starts the plugin's tasks in order, and stops them without failing a pod.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use gpushare_api::{names::MEMORY_RESOURCE, node::GpuNodeStatus, pod};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    config::Config,
    gpus,
    report::{blocked, compute_limits, metrics, writer},
    sidecar_socket,
    state::{Plugin, State},
    state_files::StateFiles,
    tasks::{Tasks, endless, first_failure},
    watch::{gpu_node, node, pods},
};

/// How long the scheduler may still bind pods after the GpuNode has stopped being ready.
const SCHEDULER_DELAY: Duration = Duration::from_secs(1);
/// Shorter than the plugin pod's termination grace period.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

pub fn run(config: Config) -> anyhow::Result<()> {
    let files = StateFiles::create(&config)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(serve(config, files));
    // A call into a hung driver must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

async fn serve(config: Config, files: StateFiles) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await.context("reading the service account")?;
    let (pods, pod_writer) = reflector::store();
    let state = watch::Sender::new(State::default());
    let (allocations_stale, start_gates) = Default::default();
    let plugin = Arc::new(Plugin { config, client, pods, state, allocations_stale, start_gates });
    let (store_status, stored) = watch::channel(GpuNodeStatus::default());

    let mut tasks = Tasks::new();
    tasks.spawn(endless("the pod watch", pods::watch(plugin.clone(), pod_writer)));
    tasks.spawn(endless("the node watch", node::watch(plugin.clone())));
    tasks.spawn(endless("the GpuNode watch", gpu_node::watch(plugin.clone())));
    tasks.spawn(pods::refresh_allocations(plugin.clone()));
    tasks.spawn(writer::keep_written(plugin.clone(), store_status));
    tasks.spawn(metrics::serve(plugin.clone(), stored.clone()));
    tasks.spawn(compute_limits::warn(plugin.clone(), stored.clone()));
    tasks.spawn(blocked::warn(plugin.clone(), stored.clone()));
    tasks.spawn(sidecar_socket::serve(plugin.clone(), stored.clone()));
    tasks.spawn(gpus::serve(plugin.clone(), files.spawn_safe.clone()));
    tasks.spawn(files.keep());

    tokio::select! {
        failure = first_failure(&mut tasks) => return failure,
        _ = terminate.recv() => {}
    }
    info!("closing the node to new pods");
    plugin.update(|state| &mut state.stopping, true);
    if plugin.state.borrow().is_registered() && timeout(DRAIN_TIMEOUT, drain(&plugin, stored)).await.is_err() {
        warn!("stopping although a bound pod may not have its GPU yet");
    }
    Ok(())
}

/// A pod that reaches the kubelet while the plugin is down fails permanently, so those already bound are served first.
async fn drain(plugin: &Plugin, mut stored: watch::Receiver<GpuNodeStatus>) {
    // During an uninstall the GpuNode can no longer be written, and no pod can be bound.
    if timeout(DRAIN_TIMEOUT / 4, stored.wait_for(|status| !status.is_open())).await.is_err() {
        return;
    }
    sleep(SCHEDULER_DELAY).await;
    let resources = [MEMORY_RESOURCE, &plugin.config.whole_resource];
    let awaits_allocation =
        |p: &Pod| pod::is_unallocated(p) && resources.iter().any(|name| pod::requests(p, name).next().is_some());
    while pods::list_uncached(plugin).await.ok().is_none_or(|pods| pods.iter().any(awaits_allocation)) {
        sleep(Duration::from_millis(200)).await;
    }
}
