//! Works out how the NVIDIA driver and a GPU reach a container on this node.
//!
//! An [`Inspector`] gathers the facts: `container_runtime` asks containerd or CRI-O how it is set up, `toolkit` reads the
//! NVIDIA runtime's settings, `cdi` reads the node's CDI specs, and `mounts` lists the driver's files. From those,
//! `choose` picks a method, or says why no container could get a GPU. The resulting [`Plan`] builds its part of the
//! response to `Allocate`.

mod cdi;
mod choose;
mod container_runtime;
mod mounts;
mod plan;
mod toolkit;

use std::path::Path;

use anyhow::{Context, ensure};
use gpushare_api::names::DRAIN_FLAGS;
use gpushare_node::{
    driver::{Driver, below},
    gpu::GpuInfo,
};
use tokio::task::block_in_place;

pub use self::plan::{Method, Plan};
use self::{choose::Facts, container_runtime::ContainerRuntime};
use crate::config::{Config, Injection};

pub struct Inspector {
    config: Config,
    driver: Driver,
    /// Its last answer, which stands while it restarts.
    runtime: Option<ContainerRuntime>,
}

impl Inspector {
    pub fn new(config: Config, driver: Driver) -> Self {
        Self { config, driver, runtime: None }
    }

    /// Also makes what the plan needs and the node lacks: device nodes, and gpushare's CDI spec.
    pub async fn plan(&mut self, gpus: &[GpuInfo]) -> anyhow::Result<Plan> {
        let always_mounts = match self.config.injection {
            Injection::Auto => self.driver.has_own_folder,
            chosen => chosen == Injection::Mounts,
        };
        if !always_mounts && let Some(runtime) = container_runtime::ask(&self.config.driver_search.host_root).await {
            self.runtime = Some(runtime);
        }
        block_in_place(|| {
            let driver = &self.driver;
            ensure!(
                driver.is_present(),
                "the driver's files in {} are gone. Unless the GPU Operator is restarting its driver pod, the driver \
                 was replaced while it was in use: run `kubectl drain {DRAIN_FLAGS}` on the node, and reboot it",
                driver.root.display()
            );
            driver.create_device_nodes(gpus.iter().map(|gpu| gpu.minor))?;
            let by_toolkit = if always_mounts { None } else { self.toolkit_method(gpus)? };
            let method = by_toolkit.map_or_else(|| mounts::of(driver).map(Method::Mounts), Ok)?;
            Ok(Plan { method, device_dir: driver.device_dir.clone(), device_nodes: driver.device_nodes()? })
        })
    }

    fn toolkit_method(&self, gpus: &[GpuInfo]) -> anyhow::Result<Option<Method>> {
        let (config, runtime) = (&self.config, self.runtime.as_ref());
        let on_node = |path: &Path| on_node(&config.driver_search.host_root, path);
        let specs = cdi::read(runtime.map(|runtime| &runtime.cdi_spec_dirs[..]), on_node);
        let facts = Facts {
            runtime,
            runtime_class: config.runtime_class.as_deref(),
            toolkit: &|program| toolkit::read(program, on_node),
            specs: &specs,
            cdi_kind: &config.cdi_kind,
            uuids: gpus.iter().map(|gpu| gpu.uuid.as_str()).collect(),
        };
        let method = choose::choose(config.injection, &facts).map_err(anyhow::Error::msg)?;
        if let Some(Method::DriverSpec(spec)) = &method {
            cdi::write_driver_spec(&config.cdi_dir, spec).context("writing gpushare's CDI spec")?;
        }
        Ok(method)
    }
}

/// Where this process sees a path of the node. The link `/var/run` is often absolute, and would lead out of the mount.
fn on_node(host_root: &Path, path: &Path) -> std::path::PathBuf {
    match path.strip_prefix("/var/run") {
        Ok(rest) => host_root.join("run").join(rest),
        Err(_) => below(host_root, path),
    }
}
