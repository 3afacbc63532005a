//! The environment with which a process joins a GPU's MPS daemon, within the limits of its share.
//!
//! The program needs no change: CUDA reads these variables when it starts, and connects to the daemon's socket in
//! `CUDA_MPS_PIPE_DIRECTORY`.

use gpushare_api::{
    compute_limit::NO_LIMIT,
    memory::{limit_mib, usable_mib},
    names::{
        ACTIVITY_SOCKET_ENV, COMPUTE_LIMIT_ENV, CUDA_HOOK_ENV, MEMORY_FRACTION_ENV, MEMORY_LIMIT_ENV,
        PIPE_DIRECTORY_ENV, START_RETRY_ENV, START_SOCKET_ENV, USABLE_MEMORY_ENV, memory_limit,
    },
};

use crate::{activity, gpu::GpuInfo, start_socket};

/// The variables for a share of `gib`. `pipe_directory` is the GPU's client folder, as the process sees it.
pub fn for_share(gpu: &GpuInfo, gib: u32, default_percent: u32, pipe_directory: &str) -> [(&'static str, String); 5] {
    [
        (PIPE_DIRECTORY_ENV, pipe_directory.to_owned()),
        (MEMORY_LIMIT_ENV, memory_limit(limit_mib(gib))),
        (COMPUTE_LIMIT_ENV, default_compute_percent(default_percent, gib, gpu).to_string()),
        (USABLE_MEMORY_ENV, usable_mib(gib).to_string()),
        (MEMORY_FRACTION_ENV, usable_fraction(gib, gpu)),
    ]
}

/// The variables that make a process ask on the start socket before it starts CUDA. The paths are as the process sees
/// them. Without an answer it waits out the keeper's hold, so that held memory cannot add up.
pub fn for_start_socket(hook_library: &str, client_dir: &str, hold_seconds: u64) -> [(&'static str, String); 3] {
    let retry_seconds = if hold_seconds == 0 { 0 } else { hold_seconds + 1 };
    [
        (CUDA_HOOK_ENV, hook_library.to_owned()),
        (START_SOCKET_ENV, format!("{client_dir}/{}", start_socket::FILE_NAME)),
        (START_RETRY_ENV, retry_seconds.to_string()),
    ]
}

/// Where a process reports its work on the GPU. The path is as the process sees it.
pub fn for_activity_socket(client_dir: &str) -> (&'static str, String) {
    (ACTIVITY_SOCKET_ENV, format!("{client_dir}/{}", activity::FILE_NAME))
}

/// A variable that turns something on or off.
pub fn switch(name: &'static str, is_on: bool) -> (&'static str, String) {
    (name, if is_on { "on" } else { "off" }.to_owned())
}

/// The usable memory as a fraction of the GPU's, rounded down, for inference engines that are sized by a fraction.
fn usable_fraction(gib: u32, gpu: &GpuInfo) -> String {
    format!("0.{:04}", usable_mib(gib) * 10_000 / gpu.memory_mib)
}

/// The steps by which the default compute limit grows for a large share.
const COMPUTE_STEPS: [u32; 3] = [25, 50, NO_LIMIT];

/// The compute limit of a share that sets none: safe on the card, and never less than the share's fraction of its
/// memory.
pub fn default_compute_percent(default: u32, gib: u32, gpu: &GpuInfo) -> u32 {
    let fraction = (100 * gib).div_ceil(gpu.shareable_gib().max(1));
    let mut candidates = [default].into_iter().chain(COMPUTE_STEPS).map(|percent| gpu.chip.default_limit(percent));
    candidates.find(|percent| *percent >= fraction).unwrap_or(NO_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::gpu_info;

    #[test]
    fn a_container_is_told_what_it_can_really_use() {
        assert_eq!((usable_mib(4), usable_fraction(4, &gpu_info()).as_str()), (3456, "0.2109"));
        assert_eq!((usable_mib(1), usable_fraction(1, &gpu_info()).as_str()), (384, "0.0234"));
    }
}
