//! `gpushare doctor`: the checks of the driver, MPS and the GPUs, for one machine's runs.

use std::process::ExitCode;

use anyhow::Result;
use gpushare_api::{
    driver::{OLDEST_TESTED, Support},
    node::{Attachment, Gpu, Health},
};

use super::{
    finding::{Check, Finding},
    neighbours::{self, Setting},
};
use crate::{machine::Machine, terminal::Format};

/// The error says why the machine has no GPUs to use.
pub fn run(machine: Result<Machine, String>, format: Option<Format>) -> Result<ExitCode> {
    let findings = match machine {
        Ok(machine) => examine(&machine),
        Err(why) => vec![Check::Driver.failed("DriverMissing", why, "mend that, and check that `nvidia-smi` works")],
    };
    super::print(findings, format)
}

fn examine(Machine { driver_version, gpus, unprotected, .. }: &Machine) -> Vec<Finding> {
    let driver = match Support::of(driver_version) {
        Support::Supported => Check::Driver.ok(format!("NVIDIA driver {driver_version} is there, with MPS")),
        _ => Check::Driver.warning(
            "UntestedDriver",
            format!("sharing is untested on NVIDIA driver {driver_version}"),
            format!("if runs fail, install driver {OLDEST_TESTED} or later"),
        ),
    };
    let unprotected = unprotected.as_ref().map(|why| {
        let cure = "use Linux 5.6 or later with kernel.yama.ptrace_scope at 0 or 1, and allow pidfd_getfd in a sandbox";
        Check::Mps.warning("NoKillProtection", format!("a killed run can break the others: {why}"), cure)
    });
    [driver].into_iter().chain(unprotected).chain(gpus.iter().flat_map(gpu)).collect()
}

fn gpu(gpu: &Gpu) -> Vec<Finding> {
    let name = format!("GPU {} ({})", gpu.index, gpu.model);
    let problem = format!("{name}: {}", gpu.message.as_deref().unwrap_or("its health check has not finished"));
    let health = match gpu.health {
        Health::Healthy => Check::Gpus.ok(format!("{name} ran a kernel through MPS")),
        Health::Failed => Check::Gpus.failed("GpuFailed", problem, "look at `nvidia-smi` and `dmesg`"),
        Health::Starting | Health::Faulted => Check::Mps.failed(
            "MpsFault",
            problem,
            "try again in a minute. In the compute mode Exclusive_Process, only one user can have MPS on a GPU",
        ),
    };
    let outside = gpu.tenants.iter().filter(|run| run.mps == Attachment::Outside).map(|run| {
        let message = format!("run {} ({}) has a process outside MPS, which only takes turns", run.pod, run.container);
        Check::Mps.failed("OutsideMps", message, "leave CUDA_MPS_PIPE_DIRECTORY in its environment as gpushare sets it")
    });
    [health].into_iter().chain(outside).chain(neighbours::check(Setting::Machine, gpu)).collect()
}
