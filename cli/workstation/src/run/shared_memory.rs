//! Removes the files that CUDA leaves in `/dev/shm` when a process that has shared GPU memory does not exit cleanly.

use std::{collections::BTreeSet, fs, path::Path};

use rustix::process::geteuid;

/// The files are named `cuda.shm.UID.PID.NUMBER`, in hexadecimal. A PID that is in use again is left alone.
pub fn remove_left_by(pids: &BTreeSet<u32>) {
    let prefix = format!("cuda.shm.{:x}.", geteuid().as_raw());
    let maker = |name: &str| u32::from_str_radix(name.strip_prefix(&prefix)?.split_once('.')?.0, 16).ok();
    for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(maker);
        if pid.is_some_and(|pid| pids.contains(&pid) && !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
