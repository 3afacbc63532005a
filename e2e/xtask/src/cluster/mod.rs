//! The local cluster: real Kubernetes in namespaces of its own, with all of its state in memory.
//!
//! [`run`] starts `local-cluster init` as the first process of a new PID namespace ([`sandbox`]). Its child sets up
//! the first node there, starts the control plane, installs the chart and executes the user's command
//! ([`boot`]). When that exits, so does init, and the kernel removes every process, mount and address.

mod boot;
mod cgroups;
mod chart;
mod config;
mod containerd;
pub mod control;
mod control_plane;
mod driver;
mod filesystem;
mod mounts;
mod network;
mod node;
mod registry;
pub mod runc;
mod sandbox;
mod service;

use std::fs::File;

use anyhow::{Result, ensure};
use config::NodeConfig;
pub use config::{CONTROL, Options};
pub use driver::machine_has_gpu;

use crate::artifacts::Artifacts;

pub fn check_machine() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the local cluster runs a kubelet, which needs root: put `sudo -E env \"PATH=$PATH\"` before this command"
    );
    Ok(())
}

/// Runs a cluster for as long as its command does, and returns the command's exit status.
/// All output goes to `output`, if there is one.
pub fn run(artifacts: &Artifacts, options: Options, output: Option<File>) -> Result<u8> {
    sandbox::run(&NodeConfig { node: 1, artifacts: artifacts.clone(), options }, output)
}
