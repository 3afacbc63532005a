//! What a container gets with its devices. The kubelet stores it, and replays it at every restart.

use std::path::Path;

use gpushare_api::names::*;

use super::{compute_limit, limits};
use crate::{
    config::{Config, Injection},
    gpu::Card,
    kubelet::api::{CdiDevice, DeviceNode, Grant, Mount},
};

/// Where CUDA images look for a mounted driver.
const DRIVER_MOUNT: &str = "/usr/local/nvidia";
const COMMON_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// The node as a grant needs to know it.
pub struct Site<'a> {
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
pub fn whole(site: &Site, cards: &[&Card]) -> Result<Grant, CannotMount> {
    let mut grant = Grant::default();
    let injection = match site.config.injection {
        Injection::Auto if site.driver_has_own_folder => Injection::Mounts,
        chosen => chosen,
    };
    // CUDA images ask the NVIDIA runtime for every GPU, so the variable is always set.
    let mut visible = "void".to_owned();
    match injection {
        Injection::Auto | Injection::Runtime => {
            visible = cards.iter().map(|card| card.uuid.as_str()).collect::<Vec<_>>().join(",");
        }
        Injection::Cdi => {
            let name = |card: &&Card| CdiDevice { name: format!("{}={}", site.config.cdi_kind, card.uuid) };
            grant.cdi = cards.iter().map(name).collect();
        }
        Injection::Mounts if site.driver_has_own_folder => grant.mounts.push(mount(site.driver_root, DRIVER_MOUNT)),
        Injection::Mounts => return Err(CannotMount(site.driver_root.display().to_string())),
    }
    grant.env.insert(VISIBLE_DEVICES_ENV.into(), visible);

    // With the runtime too: systemd takes away, at a reload, access that only a hook gave.
    if injection != Injection::Cdi {
        let names = cards.iter().map(|card| format!("nvidia{}", card.minor)).chain(COMMON_NODES.map(String::from));
        grant.nodes.extend(names.filter(|name| site.device_nodes.contains(name)).map(|name| DeviceNode {
            container_path: format!("/dev/{name}"),
            host_path: site.device_dir.join(name).display().to_string(),
            permissions: "rw".into(),
        }));
    }
    Ok(grant)
}

/// `gib` of one GPU, through its MPS daemon.
pub fn share(site: &Site, card: &Card, gib: u32) -> Result<Grant, CannotMount> {
    let mut grant = whole(site, &[card])?;
    let percent = compute_limit::default_percent(site.config.default_compute_limit_percent, gib, card);
    let env = [
        (PIPE_DIRECTORY_ENV, MPS_MOUNT.to_owned()),
        (MEMORY_LIMIT_ENV, memory_limit(limits::limit_mib(gib))),
        (COMPUTE_LIMIT_ENV, percent.to_string()),
        (USABLE_MEMORY_ENV, limits::usable_mib(gib).to_string()),
        (MEMORY_FRACTION_ENV, limits::usable_fraction(gib, card)),
    ];
    grant.env.extend(env.map(|(name, value)| (name.to_owned(), value)));
    grant.mounts.push(mount(&site.config.layout.client_dir(&card.uuid), MPS_MOUNT));
    grant.mounts.push(mount(site.spawn_safe, SPAWN_SAFE_MOUNT));
    Ok(grant)
}

/// The node's socket.
pub fn sidecar(config: &Config) -> Grant {
    Grant { mounts: vec![mount(&config.layout.node_dir(), NODE_MOUNT)], ..Grant::default() }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::fixtures::card;

    fn granted(injection: &str, own_folder: bool) -> Result<Grant, CannotMount> {
        let flags = ["plugin", "--node-name=n", "--injection", injection];
        let config = Config::from_arg_matches(&Config::augment_args(Command::new("")).get_matches_from(flags)).unwrap();
        let site = Site {
            config: &config,
            driver_root: "/opt/driver".as_ref(),
            driver_has_own_folder: own_folder,
            device_dir: "/dev".as_ref(),
            device_nodes: &["nvidia1", "nvidia6", "nvidia7", "nvidiactl", "nvidia-uvm"].map(String::from),
            spawn_safe: "/var/lib/gpushare/spawn-safe/1".as_ref(),
        };
        share(&site, &card(1), 4)
    }

    #[test]
    fn a_share_gets_its_own_card_its_limits_and_read_only_mounts() {
        let grant = granted("Auto", true).unwrap();
        let nodes: Vec<_> = grant.nodes.iter().map(|node| node.host_path.as_str()).collect();
        assert_eq!(nodes, ["/dev/nvidia6", "/dev/nvidiactl", "/dev/nvidia-uvm"]);
        let mounts: Vec<_> = grant.mounts.iter().map(|m| (&*m.host_path, &*m.container_path, m.read_only)).collect();
        assert_eq!(
            mounts,
            [
                ("/opt/driver", "/usr/local/nvidia", true),
                ("/var/lib/gpushare/mps/GPU-1/client", "/run/gpushare/mps", true),
                ("/var/lib/gpushare/spawn-safe/1", "/run/gpushare/spawn-safe", true),
            ]
        );
        assert_eq!(grant.env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], "0=4096M");
        assert_eq!(grant.env["NVIDIA_VISIBLE_DEVICES"], "void");
    }

    #[test]
    fn the_runtime_and_cdi_are_told_the_uuid() {
        assert_eq!(granted("Auto", false).unwrap().env["NVIDIA_VISIBLE_DEVICES"], "GPU-1");
        let grant = granted("CDI", false).unwrap();
        assert_eq!((&*grant.cdi[0].name, &*grant.env["NVIDIA_VISIBLE_DEVICES"]), ("nvidia.com/gpu=GPU-1", "void"));
        assert!(grant.nodes.is_empty());
    }

    #[test]
    fn a_whole_system_is_never_mounted() {
        assert_eq!(granted("Mounts", false), Err(CannotMount("/opt/driver".into())));
    }
}
