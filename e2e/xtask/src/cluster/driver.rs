//! Gives a node its NVIDIA driver, simulated or real.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{cgroups, config::NodeConfig, service};
use crate::shell::{Run, cmd, copy};

pub const SERVICE: &str = "simulated-gpu";
/// Where NVIDIA's GPU Operator puts a driver, and the plugin looks first.
const ROOT: &str = "/run/nvidia/driver";

pub fn machine_has_gpu() -> bool {
    Path::new("/dev/nvidiactl").exists()
}

pub fn start(config: &NodeConfig) -> Result<()> {
    if config.options.real {
        return gather_real();
    }
    let simulator = config.artifacts.programs.join(SERVICE);
    cmd!(simulator, "install", ROOT, "--gpus", config.options.gpus.as_deref().unwrap_or("16")).read()?;
    service::start(SERVICE, &mut cmd!(simulator, "serve", ROOT), Some(cgroups::system_entry()?))
}

/// A driver that is spread over the machine's own folders reaches containers only through NVIDIA's runtime, which
/// the cluster lacks. A copy in one folder reaches them by plain mounts.
fn gather_real() -> Result<()> {
    ensure!(machine_has_gpu(), "--real needs an NVIDIA GPU and its driver, but there is no /dev/nvidiactl");
    if Path::new("/usr/local/nvidia/lib64/libcuda.so.1").exists() {
        return Ok(());
    }
    let libraries = cmd!("/sbin/ldconfig", "-p").read()?;
    for (name, path) in
        libraries.lines().filter(|line| line.contains("64")).filter_map(|line| line.trim().split_once(' '))
    {
        if ["libcuda.", "libnvidia-ml.", "libnvidia-ptxjitcompiler.", "libnvidia-nvvm", "libnvidia-gpucomp."]
            .iter()
            .any(|start| name.starts_with(start))
        {
            copy(path.rsplit(' ').next().unwrap_or(path), format!("{ROOT}/lib64/{name}"))?;
        }
    }
    ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-smi"]
        .iter()
        .try_for_each(|name| copy(format!("/usr/bin/{name}"), format!("{ROOT}/bin/{name}")))
}
