//! The settings of a cluster and of each of its nodes, and the paths that all nodes agree on.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::artifacts::Artifacts;

/// This program's name inside the cluster.
pub const CONTROL: &str = "local-cluster";
/// What all nodes share: credentials, the kit, and the programs on the user's `PATH`.
pub const SHARED_DIR: &str = "/var/lib/local-cluster";

#[derive(clap::Args, Clone, Default, Serialize, Deserialize)]
pub struct Options {
    /// Simulated GPUs, as [COUNTx]GiB[:MODEL]: `4x16`, `24,48` or `2x16:A10,80:H100` [default: 16]
    #[arg(long)]
    pub gpus: Option<String>,
    /// Use the machine's own GPUs
    #[arg(long, conflicts_with = "gpus")]
    pub real: bool,
    /// A value for the chart, as Helm takes it
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Leave the chart uninstalled
    #[arg(long, conflicts_with = "set")]
    pub no_install: bool,
    /// Keep the node's /var/log in this folder
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

/// All that a node needs in order to start.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeConfig {
    /// Nodes count from 1.
    pub node: u8,
    pub artifacts: Artifacts,
    pub options: Options,
}

impl NodeConfig {
    pub fn node_name(&self) -> String {
        node_name(self.node)
    }
}

pub fn node_name(node: u8) -> String {
    format!("node-{node}")
}
