//! What runs on every node: the driver, containerd and the kubelet.

use std::{
    fs,
    os::unix::{fs::symlink, net::UnixStream},
};

use anyhow::Result;
use serde_json::json;

use super::{
    cgroups,
    config::{CONTROL, NodeConfig, SHARED_DIR},
    control_plane, driver, filesystem, network, registry, service,
};
use crate::{
    images::PAUSE,
    kit::KIT_DIR,
    shell::{Run, cmd, write},
};

const HOME: &str = "/var/lib/node";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Service {
    Kubelet,
    Containerd,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::Containerd => "containerd",
        }
    }

    pub fn start(self, config: &NodeConfig) -> Result<()> {
        let mut command =
            cmd!(format!("{KIT_DIR}/bin/{}", self.name()), format!("--config={HOME}/{}.conf", self.name()));
        if let Self::Kubelet = self {
            cgroups::prepare_for_kubelet()?;
            command.args([
                &format!("--kubeconfig={}", control_plane::kubeconfig(&config.node_name())),
                &format!("--node-ip={}", network::address(config.node)),
                "--node-labels=gpushare.dev/enabled=true",
                "--housekeeping-interval=30s",
            ]);
        }
        service::start(self.name(), &mut command, Some(cgroups::system_entry()?))?;
        service::wait_until(self.name(), || match self {
            Self::Kubelet => Ok(UnixStream::connect("/var/lib/kubelet/device-plugins/kubelet.sock").map(drop)?),
            Self::Containerd => Ok(UnixStream::connect("/run/containerd/containerd.sock").map(drop)?),
        })
    }
}

/// The config of the node that this process is on.
pub fn read_config() -> Result<NodeConfig> {
    let text = fs::read(format!("{HOME}/config.json"));
    Ok(serde_json::from_slice(&anyhow::Context::context(text, "this works only inside `cargo xtask cluster`")?)?)
}

pub fn configure(config: &NodeConfig) -> Result<()> {
    cmd!(format!("{KIT_DIR}/bin/busybox"), "hostname", config.node_name()).read()?;
    write(format!("{HOME}/config.json"), serde_json::to_string(config)?)?;
    if config.node == 1 && !cgroups::can_limit() {
        fs::create_dir(format!("{SHARED_DIR}/runtime"))?;
        symlink(format!("{SHARED_DIR}/bin/{CONTROL}"), format!("{SHARED_DIR}/runtime/runc"))?;
    }

    let (cni, registry) = (network::CNI_CONFIG, registry::ADDRESS);
    let containerd = format!(
        r#"version = 2
        # The first would write to the machine's /opt; the others only slow the start.
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        enable_cdi = true
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{KIT_DIR}/cni", conf_dir = "{cni}" }}
        registry = {{ config_path = "{HOME}/registries" }}"#
    );
    write(format!("{HOME}/containerd.conf"), containerd)?;
    write(format!("{HOME}/registries/_default/hosts.toml"), format!("server = \"http://{registry}\"\n[host]\n"))?;

    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        // Only the cluster's own processes can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": format!("{SHARED_DIR}/server.crt"),
        "tlsPrivateKeyFile": format!("{SHARED_DIR}/server.key"),
        // The machine is not set up for Kubernetes.
        "failSwapOn": false,
        "failCgroupV1": false,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": false,
        "resolvConf": "",
        // Nothing listens there, so a look-up fails at once; with no address, every pod would get a warning.
        "clusterDNS": [network::API_SERVER],
        "volumePluginDir": format!("{HOME}/volume-plugins"),
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        // Tests wait for what it reports.
        "nodeStatusUpdateFrequency": "1s",
        "nodeStatusReportFrequency": "5m",
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
        "registryPullQPS": 0,
        "maxPods": 250,
    });
    write(format!("{HOME}/kubelet.conf"), kubelet.to_string())
}

/// Starts all but the kubelet.
pub fn start_runtime(config: &NodeConfig) -> Result<()> {
    write("/proc/sys/kernel/random/boot_id", fs::read("/proc/sys/kernel/random/uuid")?)?;
    driver::start(config)?;
    service::start(
        "registry",
        &mut cmd!(format!("{SHARED_DIR}/bin/{CONTROL}"), "registry"),
        Some(cgroups::system_entry()?),
    )?;
    service::start("weights", &mut cgroups::best_effort_weight_service(), Some(cgroups::system_entry()?))?;
    Service::Containerd.start(config)
}

/// Kills the node's services and containers and clears `/run`, as a power cut would. Its disk stays.
pub fn power_off() -> Result<()> {
    cgroups::kill_node()?;
    ["kubelet", "containerd", "registry", "weights", driver::SERVICE].into_iter().for_each(service::remove_pid_file);
    filesystem::clear_volatile()
}
