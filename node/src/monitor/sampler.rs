//! Samples a GPU through NVML on another thread, so that a driver that hangs does not hang the monitor.

use std::{sync::Arc, time::Duration};

use tokio::task::{JoinSet, spawn_blocking};

use crate::{
    gpu::GpuInfo,
    nvml::{GpuSample, Nvml},
    running_time::timeout,
};

const NVML_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sampler {
    nvml: Arc<dyn Nvml>,
    /// The call in progress. While it hangs, no other is started.
    call: JoinSet<anyhow::Result<Option<GpuSample>>>,
}

impl Sampler {
    pub fn new(nvml: Arc<dyn Nvml>) -> Self {
        Self { nvml, call: JoinSet::new() }
    }

    /// As [`Nvml::sample`], with an error that says why the GPU cannot be used. The `info` of an unsupported GPU is
    /// read again, since an administrator may have turned MIG off.
    pub async fn sample(&mut self, info: &mut GpuInfo) -> Result<Option<GpuSample>, String> {
        if info.unsupported.is_some() {
            let (nvml, index) = (self.nvml.clone(), info.index);
            if let Ok(Ok(fresh)) = spawn_blocking(move || nvml.gpu_info(index)).await {
                *info = fresh;
            }
        }
        if let Some(why) = &info.unsupported {
            return Err(why.clone());
        }
        if self.call.is_empty() {
            let (nvml, uuid) = (self.nvml.clone(), info.uuid.clone());
            self.call.spawn_blocking(move || nvml.sample(&uuid));
        }
        match timeout(NVML_TIMEOUT, self.call.join_next()).await {
            Ok(Some(Ok(sample))) => sample.map_err(|error| format!("NVML cannot read it: {error}")),
            _ => Err("NVML does not answer".into()),
        }
    }
}
