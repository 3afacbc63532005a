//! Waits for the NVIDIA driver, starts a monitor for each GPU, and then registers the resources with the kubelet.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use gpushare_node::{
    driver::Driver,
    gpu::GpuInfo,
    health_check::WholeGpuCheck,
    monitor::{self, Backends},
    nvml::{Nvml, NvmlLibrary},
    start_socket,
};
use tokio::{
    task::block_in_place,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    allocation::device_list::Resource,
    cgroup,
    frontend::KubernetesFrontend,
    kubelet::{registration, service::Service},
    state::Plugin,
    tasks::{Tasks, endless, first_failure},
    watch::injection,
};

/// Between two attempts to load the driver, or to read a GPU that could not be read.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long an idle node waits for the first health checks, so that the kubelet's first device list is accurate.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(plugin: Arc<Plugin>, spawn_safe: PathBuf) -> anyhow::Result<()> {
    let (driver, nvml) = wait_for_driver(&plugin).await;
    let mut changes = plugin.state.subscribe();
    // A GPU is not touched before it is known who holds it, who may, and whether another plugin hands it out.
    changes
        .wait_for(|state| state.node_checked && state.allocations.is_some() && state.gpu_node_spec.is_some())
        .await?;

    let mut tasks = Tasks::new();
    let mut unread: BTreeSet<u32> = (0..nvml.gpu_count()?).collect();
    let mut first_round = true;
    loop {
        // NVML cannot even give the UUID of a GPU that has fallen off the bus, until it is back.
        for index in unread.clone() {
            match block_in_place(|| nvml.gpu_info(index)) {
                Ok(gpu) => {
                    unread.remove(&index);
                    start_monitor(&plugin, gpu, &driver, &nvml, &mut tasks).await;
                }
                Err(error) if first_round => warn!(index, "reading a GPU: {error}"),
                Err(_) => {}
            }
        }
        if std::mem::take(&mut first_round) {
            plugin.update(|state| &mut state.gpus_listed, true);
            // A kubelet that restarts before the registration can fail the pods that hold a GPU.
            let may_register = changes.wait_for(|state| {
                !state.allocations().is_empty() || state.gpus.values().all(|gpu| gpu.first_check_done)
            });
            let _ = timeout(FIRST_CHECK_TIMEOUT, may_register).await;
            tasks.spawn(endless("the injection watch", injection::start(plugin.clone(), driver.clone()).await));
            for resource in Resource::ALL {
                let service = Service { plugin: plugin.clone(), resource, spawn_safe: spawn_safe.clone() };
                tasks.spawn(endless("registration", registration::keep_registered(service)));
            }
        }
        if let Ok(failure) = timeout(RETRY_INTERVAL, first_failure(&mut tasks)).await {
            return failure;
        }
    }
}

async fn start_monitor(plugin: &Arc<Plugin>, gpu: GpuInfo, driver: &Driver, nvml: &Arc<dyn Nvml>, tasks: &mut Tasks) {
    let uuid = gpu.uuid.clone();
    let mut backends = Backends::real(&uuid, nvml.clone(), driver, &plugin.config.state_dir, cgroup::process_table());
    if gpu.whole_only {
        backends.health_check = Arc::new(WholeGpuCheck { driver: driver.clone(), uuid: uuid.clone() });
    }
    let frontend = Box::new(KubernetesFrontend::new(plugin.clone(), uuid.clone()));
    // Starting the monitor publishes the GPU, and from then on the kubelet may ask for its gate.
    let mut gates = plugin.start_gates.lock().await;
    let client_dir = plugin.config.state_dir.client_dir(&uuid);
    let activity = backends.activity.clone().serve(client_dir.clone(), backends.processes.clone());
    let (gate, task) = monitor::start(gpu, plugin.config.hold_seconds, backends, frontend);
    gates.insert(uuid, gate.clone());
    tasks.spawn(endless(
        "a GPU's start socket",
        start_socket::serve(client_dir, move |pid| gate.clone().cuda_start(pid)),
    ));
    tasks.spawn(endless("a GPU's activity socket", activity));
    tasks.spawn(endless("a GPU's monitor", task));
}

async fn wait_for_driver(plugin: &Plugin) -> (Driver, Arc<dyn Nvml>) {
    let load = || -> anyhow::Result<_> {
        let driver = plugin.config.driver_search.find()?;
        Ok((NvmlLibrary::load(&driver)?, driver))
    };
    loop {
        match block_in_place(load) {
            Ok((nvml, driver)) => {
                info!(version = nvml.driver_version, root = %driver.root.display(), "found the NVIDIA driver");
                plugin.update(|state| &mut state.driver, Some(Ok(nvml.driver_version.clone())));
                return (driver, Arc::new(nvml));
            }
            Err(error) => {
                let missing = Some(Err(format!("{error:#}")));
                if plugin.state.borrow().driver != missing {
                    warn!("waiting for the driver: {error:#}");
                }
                plugin.update(|state| &mut state.driver, missing);
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}
