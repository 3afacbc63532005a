//! Starts the plugin's tasks in order, and stops them without failing a pod.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use gpushare_api::{names::MEMORY_RESOURCE, node::GpuNodeStatus, pod};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector;
use nvml_wrapper::Nvml;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, watch},
    task::{JoinSet, block_in_place},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    allocation::offer::Resource,
    config::Config,
    driver::Driver,
    gpu::nvml,
    holdings,
    kubelet::{registration, service::Service},
    monitor::{Gates, Monitor},
    node, pod_socket,
    report::{compute_limits, metrics, writer},
    spawn_safe,
    state::{Plugin, State},
};

const SEARCH_GAP: Duration = Duration::from_secs(2);
/// How long registration waits for the first health checks, so that the kubelet's first list is the true one.
const FIRST_CHECK: Duration = Duration::from_secs(5);
/// How long placement may take to hear that the node has closed.
const BIND_LAG: Duration = Duration::from_secs(1);
/// Within the pod's grace period.
const LONGEST_STOP: Duration = Duration::from_secs(20);

type Tasks = JoinSet<anyhow::Result<()>>;

pub fn run(config: Config) -> anyhow::Result<()> {
    let _turn = config.layout.take_turn("plugin").context("taking the node's plugin lock")?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(serve(config));
    // A call into a wedged driver must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

/// For a task that has no error of its own to end with.
async fn endless(name: &'static str, task: impl Future<Output = ()>) -> anyhow::Result<()> {
    task.await;
    anyhow::bail!("{name} ended")
}

/// Every task runs for as long as the plugin does, so the first to end is a failure.
async fn first_failure(tasks: &mut Tasks) -> anyhow::Result<()> {
    tasks.join_next().await.context("no task is running")??
}

async fn serve(config: Config) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await.context("reading the service account")?;
    let (pods, pod_writer) = reflector::store();
    let state = watch::Sender::new(State::default());
    let plugin = Arc::new(Plugin { config, client, pods, state, holdings_stale: Notify::new() });
    let (store_status, stored) = watch::channel(GpuNodeStatus::default());

    let mut tasks = Tasks::new();
    tasks.spawn(endless("the pod watch", holdings::watch_pods(plugin.clone(), pod_writer)));
    tasks.spawn(endless("the node watch", node::follow(plugin.clone())));
    tasks.spawn(holdings::follow(plugin.clone()));
    tasks.spawn(writer::keep_written(plugin.clone(), store_status));
    tasks.spawn(metrics::serve(plugin.clone(), stored.clone()));
    tasks.spawn(compute_limits::warn(plugin.clone(), stored.clone()));
    tasks.spawn(pod_socket::serve(plugin.clone(), stored.clone()));
    tasks.spawn(offer_gpus(plugin.clone()));

    tokio::select! {
        failure = first_failure(&mut tasks) => return failure,
        _ = terminate.recv() => {}
    }
    info!("closing the node to new pods");
    plugin.update(|state| &mut state.stopping, true);
    if plugin.state.borrow().is_registered() && timeout(LONGEST_STOP, drain(&plugin, stored)).await.is_err() {
        warn!("stopping although a pod may still be on its way");
    }
    Ok(())
}

/// A pod that reaches the kubelet while the plugin is away fails for good, so those already bound are served first.
async fn drain(plugin: &Plugin, mut stored: watch::Receiver<GpuNodeStatus>) {
    // During an uninstall the GpuNode can no longer be written, and no pod can be bound.
    if timeout(LONGEST_STOP / 4, stored.wait_for(|status| !status.is_open())).await.is_err() {
        return;
    }
    sleep(BIND_LAG).await;
    let resources = [MEMORY_RESOURCE, &plugin.config.whole_resource];
    let on_its_way =
        |p: &Pod| pod::is_unallocated(p) && resources.iter().any(|name| pod::requests(p, name).next().is_some());
    while holdings::live_pods(plugin).await.ok().is_none_or(|pods| pods.iter().any(on_its_way)) {
        sleep(Duration::from_millis(200)).await;
    }
}

fn open_driver(config: &Config) -> anyhow::Result<(Driver, Nvml, String)> {
    let driver = config.search.find()?;
    driver.copy_device_nodes().context("making the GPUs' device nodes")?;
    let nvml = Nvml::builder().lib_path(driver.nvml_path().as_os_str()).init();
    let nvml = nvml.with_context(|| format!("starting NVML from {}", driver.root.display()))?;
    anyhow::ensure!(nvml.device_count()? > 0, "the driver in {} finds no GPU", driver.root.display());
    let version = nvml.sys_driver_version()?;
    Ok((driver, nvml, version))
}

async fn wait_for_driver(plugin: &Plugin) -> (Driver, Arc<Nvml>) {
    loop {
        match block_in_place(|| open_driver(&plugin.config)) {
            Ok((driver, nvml, version)) => {
                info!(version, root = %driver.root.display(), "found the NVIDIA driver");
                plugin.update(|state| &mut state.driver, Some(Ok(version)));
                return (driver, Arc::new(nvml));
            }
            Err(error) => {
                let missing = Some(Err(format!("{error:#}")));
                if plugin.state.borrow().driver != missing {
                    warn!("waiting for the driver: {error:#}");
                }
                plugin.update(|state| &mut state.driver, missing);
                sleep(SEARCH_GAP).await;
            }
        }
    }
}

async fn offer_gpus(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    let config = &plugin.config;
    let spawn_safe = spawn_safe::install(&config.spawn_safe_dir, &config.layout.spawn_safe_dir())
        .with_context(|| format!("copying {} to the node", config.spawn_safe_dir.display()))?;
    let (driver, nvml) = wait_for_driver(&plugin).await;
    let mut changes = plugin.state.subscribe();
    // A GPU is not touched before it is known who holds it, and whether another plugin hands it out.
    changes.wait_for(|state| state.node_uid.is_some() && state.holdings.is_some()).await?;

    let (gates, mut tasks) = (Gates::default(), Tasks::new());
    let mut unread: BTreeSet<u32> = (0..nvml.device_count()?).collect();
    let mut first_round = true;
    loop {
        // A GPU that has fallen off the bus cannot even be named until it is back.
        for index in unread.clone() {
            match block_in_place(|| nvml::card(&nvml, index)) {
                Ok(card) => {
                    unread.remove(&index);
                    let knocks = gates.add(&card.uuid).await;
                    let monitor = Monitor::new(plugin.clone(), nvml.clone(), driver.clone(), card);
                    tasks.spawn(endless("a GPU's monitor", monitor.run(knocks)));
                }
                Err(error) if first_round => warn!(index, "reading a GPU: {error}"),
                Err(_) => {}
            }
        }
        if std::mem::take(&mut first_round) {
            plugin.update(|state| &mut state.surveyed, true);
            let _ = timeout(FIRST_CHECK, changes.wait_for(|state| state.gpus.values().all(|gpu| gpu.checked))).await;
            for resource in Resource::ALL {
                let (driver, spawn_safe, gates) = (driver.clone(), spawn_safe.clone(), gates.clone());
                let service = Service { plugin: plugin.clone(), resource, driver, spawn_safe, gates };
                tasks.spawn(endless("registration", registration::keep_registered(service)));
            }
        }
        if let Ok(failure) = timeout(SEARCH_GAP, first_failure(&mut tasks)).await {
            return failure;
        }
    }
}
