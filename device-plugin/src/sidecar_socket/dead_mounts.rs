//! Restarts the sidecars that have mounted a folder that was deleted since. They could never reach the node's socket
//! again, so their pods' readiness would stay as it is for ever. A new container mounts the new folder.
//!
//! The plugin does this, and not the sidecar itself, because a sidecar may be from an older release.

use std::{fs, os::unix::fs::MetadataExt};

use gpushare_api::names::NODE_MOUNT;
use gpushare_node::process::ProcessTable;
use tracing::{info, warn};

use crate::cgroup;

const COMMAND_LINE: &[u8] = b"gpushare-sidecar\0run\0";

pub fn restart_sidecars() {
    let table = cgroup::process_table();
    for process in table.pids().into_iter().flatten().filter_map(|pid| table.open(pid).ok()) {
        let pid = process.pid();
        if fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|command| command == COMMAND_LINE)
            && fs::metadata(format!("/proc/{pid}/root{NODE_MOUNT}")).is_ok_and(|folder| folder.nlink() == 0)
            && let Some(owner) = process.owner()
        {
            match process.kill() {
                Ok(()) => info!(pod_uid = owner.workload, "restarting a sidecar whose mounted folder was deleted"),
                Err(error) => warn!(pod_uid = owner.workload, "killing a sidecar: {error}"),
            }
        }
    }
}
