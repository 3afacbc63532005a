//! The plugin's settings. The chart passes its values as these flags.

use std::path::PathBuf;

use gpushare_api::names::WHOLE_RESOURCE;
use gpushare_node::{driver::DriverSearch, state_dir::StateDir};

#[derive(Clone, Debug, clap::Args)]
pub struct Config {
    /// The name of this node.
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,
    /// The name of this pod.
    #[arg(long, env = "HOSTNAME", default_value = "")]
    pub pod_name: String,
    #[command(flatten)]
    pub state_dir: StateDir,
    #[command(flatten)]
    pub driver_search: DriverSearch,
    /// How the driver reaches a container.
    #[arg(long, value_enum, ignore_case = true, default_value_t = Injection::Auto)]
    pub injection: Injection,
    /// The kind of the GPUs in the node's CDI specs.
    #[arg(long, default_value = "nvidia.com/gpu")]
    pub cdi_kind: String,
    /// The node's `/var/run/cdi`, for gpushare's own CDI spec.
    #[arg(long, default_value = "/run/cdi")]
    pub cdi_dir: PathBuf,
    /// The RuntimeClass that admission gives GPU pods.
    #[arg(long)]
    pub runtime_class: Option<String>,
    /// Reports each whole GPU's NUMA node, if the node is labelled gpushare.dev/mode=whole.
    #[arg(long)]
    pub report_numa: bool,
    /// The resource under which whole GPUs are offered.
    #[arg(long, default_value = WHOLE_RESOURCE)]
    pub whole_resource: String,
    /// The compute cap of a share that sets none, unless it has a larger fraction of the card's memory or the cap is
    /// not known to be safe on the card.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=100))]
    pub default_compute_limit_percent: u32,
    /// Leaves cuBLAS's choice of kernels alone, except in containers that set GPUSHARE_LEAN_KERNELS=on.
    #[arg(long)]
    pub no_lean_kernels: bool,
    /// Measures no busy time, except in containers that set GPUSHARE_BUSY_TIME=on or that burst.
    #[arg(long)]
    pub no_busy_time: bool,
    /// How long the keeper holds a dead client's descriptors. 0 turns the protection off.
    #[arg(long, default_value_t = 5)]
    pub hold_seconds: u64,
    /// The folder with the kubelet's registration socket.
    #[arg(long, default_value = "/var/lib/kubelet/device-plugins")]
    pub device_plugin_dir: PathBuf,
    /// The kubelet's pod-resources socket.
    #[arg(long, default_value = "/var/lib/kubelet/pod-resources/kubelet.sock")]
    pub pod_resources_socket: PathBuf,
    /// The image's folder with the preload library and the Python package.
    #[arg(long, default_value = "/usr/share/gpushare/spawn-safe")]
    pub spawn_safe_dir: PathBuf,
    /// The port of the Prometheus metrics.
    #[arg(long, default_value_t = 8080)]
    pub metrics_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Injection {
    /// Mounts if the driver has a folder of its own. Otherwise the first of the others that works on the node.
    Auto,
    /// The NVIDIA container runtime, told by NVIDIA_VISIBLE_DEVICES.
    Runtime,
    /// A device of the node's CDI specs.
    Cdi,
    /// The driver's folder at /usr/local/nvidia or, if it has none of its own, each of its files.
    Mounts,
}
