//! Builds the response to `Allocate`: a container's variables, mounts and device nodes. The kubelet stores it, and uses
//! it again at every restart of the container.

use std::path::Path;

use gpushare_api::names::{MPS_MOUNT, NODE_MOUNT, SPAWN_SAFE_MOUNT, VISIBLE_DEVICES_ENV};
use gpushare_node::{client_env, gpu::GpuInfo};

use crate::{
    config::{Config, Injection},
    proto::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount},
};

/// Where CUDA images look for a mounted driver.
const DRIVER_MOUNT: &str = "/usr/local/nvidia";
const COMMON_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// Where things are on this node.
pub struct NodeSetup<'a> {
    pub config: &'a Config,
    pub driver_root: &'a Path,
    pub driver_has_own_folder: bool,
    pub device_dir: &'a Path,
    /// The names of the device nodes that exist.
    pub device_nodes: &'a [String],
    pub spawn_safe: &'a Path,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "driver.injection is Mounts, but the driver in {0} shares its folder with a system: use Runtime or CDI, or set \
     driver.root to a folder with only the driver's lib64 and bin"
)]
pub struct CannotMount(String);

fn mount(host: &Path, container: &str) -> Mount {
    Mount { container_path: container.into(), host_path: host.display().to_string(), read_only: true }
}

/// The driver and these GPUs, and no others.
pub fn whole(setup: &NodeSetup, gpus: &[&GpuInfo]) -> Result<ContainerAllocateResponse, CannotMount> {
    let mut response = ContainerAllocateResponse::default();
    let injection = match setup.config.injection {
        Injection::Auto if setup.driver_has_own_folder => Injection::Mounts,
        chosen => chosen,
    };
    // CUDA images ask the NVIDIA runtime for every GPU, so the variable is always set.
    let mut visible = "void".to_owned();
    match injection {
        Injection::Auto | Injection::Runtime => {
            visible = gpus.iter().map(|gpu| gpu.uuid.as_str()).collect::<Vec<_>>().join(",");
        }
        Injection::Cdi => {
            let name = |gpu: &&GpuInfo| CdiDevice { name: format!("{}={}", setup.config.cdi_kind, gpu.uuid) };
            response.cdi_devices = gpus.iter().map(name).collect();
        }
        Injection::Mounts if setup.driver_has_own_folder => {
            response.mounts.push(mount(setup.driver_root, DRIVER_MOUNT))
        }
        Injection::Mounts => return Err(CannotMount(setup.driver_root.display().to_string())),
    }
    response.envs.insert(VISIBLE_DEVICES_ENV.into(), visible);

    // Device nodes are listed even with the NVIDIA runtime: when systemd reloads, it revokes access that only a hook
    // gave.
    if injection != Injection::Cdi {
        let names = gpus.iter().map(|gpu| format!("nvidia{}", gpu.minor)).chain(COMMON_NODES.map(String::from));
        response.devices.extend(names.filter(|name| setup.device_nodes.contains(name)).map(|name| DeviceSpec {
            container_path: format!("/dev/{name}"),
            host_path: setup.device_dir.join(name).display().to_string(),
            permissions: "rw".into(),
        }));
    }
    Ok(response)
}

/// `gib` of one GPU, through its MPS daemon.
pub fn share(setup: &NodeSetup, gpu: &GpuInfo, gib: u32) -> Result<ContainerAllocateResponse, CannotMount> {
    let mut response = whole(setup, &[gpu])?;
    let env = client_env::for_share(gpu, gib, setup.config.default_compute_limit_percent, MPS_MOUNT);
    response.envs.extend(env.map(|(name, value)| (name.to_owned(), value)));
    response.mounts.push(mount(&setup.config.state_dir.client_dir(&gpu.uuid), MPS_MOUNT));
    response.mounts.push(mount(setup.spawn_safe, SPAWN_SAFE_MOUNT));
    Ok(response)
}

/// The node's socket.
pub fn sidecar(config: &Config) -> ContainerAllocateResponse {
    ContainerAllocateResponse {
        mounts: vec![mount(&config.state_dir.node_dir(), NODE_MOUNT)],
        ..ContainerAllocateResponse::default()
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::fixtures::gpu_info;

    fn allocated(injection: &str, own_folder: bool) -> Result<ContainerAllocateResponse, CannotMount> {
        let flags = ["plugin", "--node-name=n", "--injection", injection];
        let config = Config::from_arg_matches(&Config::augment_args(Command::new("")).get_matches_from(flags)).unwrap();
        let setup = NodeSetup {
            config: &config,
            driver_root: "/opt/driver".as_ref(),
            driver_has_own_folder: own_folder,
            device_dir: "/dev".as_ref(),
            device_nodes: &["nvidia1", "nvidia6", "nvidia7", "nvidiactl", "nvidia-uvm"].map(String::from),
            spawn_safe: "/var/lib/gpushare/spawn-safe/1".as_ref(),
        };
        share(&setup, &gpu_info(1), 4)
    }

    #[test]
    fn a_share_gets_its_own_card_its_limits_and_read_only_mounts() {
        let response = allocated("Auto", true).unwrap();
        let nodes: Vec<_> = response.devices.iter().map(|node| node.host_path.as_str()).collect();
        assert_eq!(nodes, ["/dev/nvidia6", "/dev/nvidiactl", "/dev/nvidia-uvm"]);
        let mounts: Vec<_> = response.mounts.iter().map(|m| (&*m.host_path, &*m.container_path, m.read_only)).collect();
        assert_eq!(
            mounts,
            [
                ("/opt/driver", "/usr/local/nvidia", true),
                ("/var/lib/gpushare/mps/GPU-1/client", "/run/gpushare/mps", true),
                ("/var/lib/gpushare/spawn-safe/1", "/run/gpushare/spawn-safe", true),
            ]
        );
        assert_eq!(response.envs["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], "0=4096M");
        assert_eq!(response.envs["NVIDIA_VISIBLE_DEVICES"], "void");
    }

    #[test]
    fn the_runtime_and_cdi_are_told_the_uuid() {
        assert_eq!(allocated("Auto", false).unwrap().envs["NVIDIA_VISIBLE_DEVICES"], "GPU-1");
        let response = allocated("CDI", false).unwrap();
        assert_eq!(
            (&*response.cdi_devices[0].name, &*response.envs["NVIDIA_VISIBLE_DEVICES"]),
            ("nvidia.com/gpu=GPU-1", "void")
        );
        assert!(response.devices.is_empty());
    }

    #[test]
    fn a_whole_system_is_never_mounted() {
        assert_eq!(allocated("Mounts", false), Err(CannotMount("/opt/driver".into())));
    }
}
