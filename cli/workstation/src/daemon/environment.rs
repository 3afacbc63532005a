//! The variables of a run, which are those of a share container. Nothing here does I/O.

use std::path::Path;

use clap::ValueEnum;
use gpushare_api::{
    compute_limit::Safety,
    names::{
        BURST_LIMIT_ENV, BUSY_TIME_ENV, COMPUTE_BURST_ENV, COMPUTE_LIMIT_ENV, CUDA_HOOK_ENV, LEAN_KERNELS_ENV,
        MEMORY_LIMIT_ENV, PRIORITY_ENV, PYTHON_SPAWN_ENV, memory_limit,
    },
};
use gpushare_node::{client_env, gpu::GpuInfo};

use super::injected;
use crate::{
    protocol::{Environment, HOLD_SECONDS},
    settings::{Priority, PythonSpawn, RunSettings},
};

/// As in the chart.
const DEFAULT_COMPUTE_PERCENT: u32 = 50;

pub struct Folders<'a> {
    pub state: &'a Path,
    pub pipe_dir: &'a Path,
    pub client_dir: &'a Path,
}

/// The cap of a process that does not burst.
pub fn plain_cap(settings: &RunSettings, gpu: &GpuInfo) -> u32 {
    let default = || client_env::default_compute_percent(DEFAULT_COMPUTE_PERCENT, settings.gib().unwrap_or(1), gpu);
    settings.compute_limit.map_or_else(default, |asked| gpu.chip.limit_for(asked))
}

/// The limit in force, and what the user should know of it.
pub fn compute_limit(settings: &RunSettings, gpu: &GpuInfo) -> (u32, Option<String>) {
    let percent = plain_cap(settings, gpu);
    let Some(asked) = settings.compute_limit else { return (percent, None) };
    if settings.compute_burst {
        return (asked, None);
    }
    let remark = match gpu.chip.safety(percent) {
        _ if percent != asked => {
            Some(format!("is {percent}, since under {asked} % cuBLAS can give wrong results on this GPU"))
        }
        Safety::Safe => None,
        _ => {
            Some("is untested on this GPU, and may make cuBLAS give wrong results: compare with and without it".into())
        }
    };
    (percent, remark.map(|remark| format!("the compute limit {remark}")))
}

pub fn build(settings: &RunSettings, gpu: &GpuInfo, gib: u32, folders: &Folders) -> Environment {
    let text = |path: &Path| path.display().to_string();
    let library = |name| text(&injected::path(folders.state, name));
    let hook =
        client_env::for_start_socket(&library("libgpushare_cuda_hook.so"), &text(folders.client_dir), HOLD_SECONDS);
    // A profiler needs the hook's variable for itself.
    let (mut defaults, start_socket): (Vec<_>, Vec<_>) = hook.into_iter().partition(|(name, _)| *name == CUDA_HOOK_ENV);
    defaults.extend([LEAN_KERNELS_ENV, BUSY_TIME_ENV].map(|name| client_env::switch(name, true)));

    // A later entry replaces an earlier one.
    let mut set = Vec::from(client_env::for_share(gpu, gib, DEFAULT_COMPUTE_PERCENT, &text(folders.pipe_dir)));
    set.extend(start_socket);
    set.push(client_env::for_activity_socket(&text(folders.client_dir)));
    // Many releases of vLLM accept only a number. MPS shows just this GPU, so 0 is the only number that can be right.
    set.push(("CUDA_VISIBLE_DEVICES", if gpu.index == 0 { "0".into() } else { gpu.uuid.clone() }));
    set.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
    set.push((COMPUTE_LIMIT_ENV, plain_cap(settings, gpu).to_string()));
    // A run within a run would inherit these.
    set.push(client_env::switch(COMPUTE_BURST_ENV, settings.compute_burst));
    set.extend(settings.compute_burst.then(|| (BURST_LIMIT_ENV, compute_limit(settings, gpu).0.to_string())));
    set.extend(settings.memory_per_process.as_ref().map(|size| (MEMORY_LIMIT_ENV, memory_limit(size.mib()))));
    set.extend(
        settings.compute_priority.map(|priority| (PRIORITY_ENV, u8::from(priority == Priority::Low).to_string())),
    );
    let spawn = settings.python_spawn.and_then(|mode| mode.to_possible_value());
    set.extend(spawn.map(|mode| (PYTHON_SPAWN_ENV, mode.get_name().to_owned())));
    defaults.push((PYTHON_SPAWN_ENV, "auto".into()));

    let owned =
        |variables: Vec<(&str, String)>| variables.into_iter().map(|(name, value)| (name.into(), value)).collect();
    let preload = (settings.python_spawn != Some(PythonSpawn::Never)).then(|| library("libgpushare_preload.so"));
    Environment { set: owned(set), defaults: owned(defaults), preload }
}
