//! Builds the response to `Allocate`: a container's variables, mounts and device nodes. The kubelet stores it, and uses
//! it again at every restart of the container.

use std::path::Path;

use gpushare_api::names::{
    BUSY_TIME_ENV, CUDA_HOOK_LIBRARY, LEAN_KERNELS_ENV, MPS_MOUNT, MPS_SOCKETS_MOUNT, NODE_MOUNT, SPAWN_SAFE_MOUNT,
};
use gpushare_node::{client_env, gpu::GpuInfo};

use crate::{
    config::Config,
    injection::Plan,
    proto::device_plugin::{ContainerAllocateResponse, Mount},
};

/// Where things are on this node.
pub struct NodeSetup<'a> {
    pub config: &'a Config,
    pub injection: &'a Plan,
    pub spawn_safe: &'a Path,
}

fn mount(host: &Path, container: &str) -> Mount {
    Mount { container_path: container.into(), host_path: host.display().to_string(), read_only: true }
}

/// `gib` of one GPU, through its MPS daemon.
pub fn share(setup: &NodeSetup, gpu: &GpuInfo, gib: u32, pipe_dir: u32) -> ContainerAllocateResponse {
    let mut response = setup.injection.response(&[gpu]);
    let env = client_env::for_share(gpu, gib, setup.config.default_compute_limit_percent, MPS_MOUNT);
    let hook = client_env::for_start_socket(CUDA_HOOK_LIBRARY, MPS_SOCKETS_MOUNT, setup.config.hold_seconds);
    let env = env.into_iter().chain(hook).chain([
        client_env::for_activity_socket(MPS_SOCKETS_MOUNT),
        client_env::switch(LEAN_KERNELS_ENV, !setup.config.no_lean_kernels),
        client_env::switch(BUSY_TIME_ENV, !setup.config.no_busy_time),
    ]);
    response.envs.extend(env.map(|(name, value)| (name.to_owned(), value)));
    response.mounts.push(mount(&setup.config.state_dir.pipe_dir(&gpu.uuid, pipe_dir), MPS_MOUNT));
    response.mounts.push(mount(&setup.config.state_dir.client_dir(&gpu.uuid), MPS_SOCKETS_MOUNT));
    response.mounts.push(mount(setup.spawn_safe, SPAWN_SAFE_MOUNT));
    response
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
    use crate::fixtures::{gpu_info, injection_plan};

    #[test]
    fn a_share_gets_its_own_card_its_limits_and_read_only_mounts() {
        let flags = ["plugin", "--node-name=n"];
        let config = Config::from_arg_matches(&Config::augment_args(Command::new("")).get_matches_from(flags)).unwrap();
        let spawn_safe = "/var/lib/gpushare/spawn-safe/1".as_ref();
        let response =
            share(&NodeSetup { config: &config, injection: &injection_plan(), spawn_safe }, &gpu_info(1), 4, 7);
        let nodes: Vec<_> = response.devices.iter().map(|node| node.host_path.as_str()).collect();
        assert_eq!(nodes, ["/dev/nvidia6", "/dev/nvidiactl", "/dev/nvidia-uvm"]);
        let mounts: Vec<_> = response.mounts.iter().map(|m| (&*m.host_path, &*m.container_path, m.read_only)).collect();
        assert_eq!(
            mounts,
            [
                ("/opt/driver", "/usr/local/nvidia", true),
                ("/var/lib/gpushare/mps/GPU-1/containers/7", "/run/gpushare/mps", true),
                ("/var/lib/gpushare/mps/GPU-1/client", "/run/gpushare/mps-sockets", true),
                ("/var/lib/gpushare/spawn-safe/1", "/run/gpushare/spawn-safe", true),
            ]
        );
        assert_eq!(response.envs["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], "0=4096M");
        assert_eq!(response.envs["NVIDIA_VISIBLE_DEVICES"], "void");
        assert_eq!(response.envs["GPUSHARE_LEAN_KERNELS"], "on");
    }
}
