//! The device nodes: which GPUs a process can see, and whether a context's descriptor is still open anywhere.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::cards::CardSpec;
use crate::protocol::{GpuSnapshot, Id};

pub const CONTROL_NODE: &str = "/dev/nvidiactl";
pub const UVM_NODE: &str = "/dev/nvidia-uvm";
pub const UVM_TOOLS_NODE: &str = "/dev/nvidia-uvm-tools";

pub fn node(card: &CardSpec) -> PathBuf {
    format!("/dev/nvidia{}", card.minor).into()
}

pub fn open(node: impl AsRef<Path>) -> io::Result<File> {
    File::options().read(true).write(true).open(node)
}

/// The GPUs whose device node this process can open.
pub fn reachable(mut gpus: Vec<GpuSnapshot>) -> Vec<GpuSnapshot> {
    gpus.retain(|gpu| open(node(&gpu.card)).is_ok());
    gpus
}

/// Applies `CUDA_VISIBLE_DEVICES`: ordinals or beginnings of UUIDs, up to the first that names no working GPU.
pub fn visible_to_cuda(mut gpus: Vec<GpuSnapshot>) -> Vec<GpuSnapshot> {
    gpus.retain(|gpu| !gpu.lost);
    let Ok(wanted) = std::env::var("CUDA_VISIBLE_DEVICES") else { return gpus };
    let find = |name: &str| match name.parse::<usize>() {
        Ok(ordinal) => gpus.get(ordinal),
        Err(_) => gpus.iter().find(|gpu| name.starts_with("GPU-") && gpu.card.uuid_text().starts_with(name)),
    };
    wanted.split(',').map_while(|name| find(name.trim()).cloned()).collect()
}

/// Ties a context to this open file. The lock lasts until the last copy of the descriptor is closed, in any process.
pub fn claim(node: &File, context: Id) -> io::Result<()> {
    lock_command(node, libc::F_OFD_SETLK, context).map(drop)
}

/// Whether the file that claimed the context is still open; `node` is another opening of the same device node.
pub fn is_claimed(node: &File, context: Id) -> bool {
    lock_command(node, libc::F_OFD_GETLK, context).is_ok_and(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

fn lock_command(node: &File, command: i32, context: Id) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: context.cast_signed(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(node.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}
