//! A node's view of the file system: the machine's, with private folders wherever Kubernetes or the driver writes.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, mount_move, unmount};

use super::{
    cgroups,
    config::{NodeConfig, SHARED_DIR},
    mounts::{bind, mount, replace, tmpfs},
};
use crate::shell::{Run, cmd, write};

/// The kubelet would set these for the whole machine, so it is given plain files in their place.
const MACHINE_WIDE_SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];
const DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "kmsg"];

pub fn prepare(config: &NodeConfig) -> Result<()> {
    for needed in [&std::env::current_dir()?, &config.artifacts.kit, &config.artifacts.programs] {
        let hidden = ["/run", "/var/lib", "/var/log"].iter().any(|dir| needed.starts_with(dir));
        ensure!(!hidden, "a node has its own /run, /var/lib and /var/log, which would hide {}", needed.display());
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("proc", "/proc", "")?;
    replace("/run", || tmpfs("/run"))?;

    let staging = "/run/staging";
    if config.node == 1 {
        tmpfs(staging)?;
        bind(&config.artifacts.kit, format!("{staging}/kit"))?;
    } else {
        bind(SHARED_DIR, staging)?;
    }
    replace("/var/lib", || tmpfs("/var/lib"))?;
    fs::create_dir(SHARED_DIR)?;
    mount_move(staging, SHARED_DIR)?;

    match &config.options.logs {
        Some(logs) => {
            fs::create_dir_all(logs)?;
            bind(logs, "/var/log")?;
        }
        None => tmpfs("/var/log")?,
    }
    if !config.options.real {
        private_dev(staging)?;
    }
    fs::remove_dir(staging)?;
    cgroups::mount_own()?;
    for setting in MACHINE_WIDE_SYSCTLS {
        if let Ok(value) = fs::read(format!("/proc/sys/{setting}")) {
            shadow_sysctl(setting, value)?;
        }
    }
    shadow_sysctl("kernel/random/boot_id", "")?;
    Ok(mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// A `/dev` in which the simulated driver can make its devices.
fn private_dev(staging: &str) -> Result<()> {
    tmpfs(staging)?;
    cmd!("cp", "-a", "-t", staging).args(DEVICES.map(|name| format!("/dev/{name}"))).read()?;
    cmd!("mknod", "-m", "666", format!("{staging}/ptmx"), "c", "5", "2").read()?;
    bind("/dev/pts", format!("{staging}/pts"))?;
    mount("tmpfs", format!("{staging}/shm"), "mode=1777")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("{staging}/{name}"))?;
    }
    Ok(mount_move(staging, "/dev")?)
}

fn shadow_sysctl(setting: &str, value: impl AsRef<[u8]>) -> Result<()> {
    let file = format!("/var/lib/node/settings/{setting}");
    write(&file, value)?;
    bind(file, format!("/proc/sys/{setting}"))
}

/// What a power cut does: pods' volumes are unmounted, and `/run` is empty.
pub fn clear_volatile() -> Result<()> {
    let table = fs::read_to_string("/proc/self/mounts")?;
    let points = table.lines().rev().filter_map(|line| line.split(' ').nth(1));
    for point in points
        .filter(|point| ["/run/", "/var/lib/kubelet/", "/var/lib/gpushare/"].iter().any(|dir| point.starts_with(dir)))
    {
        // It may already have been unmounted with its parent.
        unmount(point, UnmountFlags::DETACH).ok();
    }
    cmd!("find", "/run", "-xdev", "-mindepth", "1", "-delete").read().map(drop)
}
