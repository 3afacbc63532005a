//! Turns a share's size into a container's memory limit, and into what is left of that after one CUDA context.

/// What one CUDA context takes out of a share with no compute cap: 516 MiB on an H200, 640 once PyTorch has loaded
/// its kernels.
pub const CONTEXT_MIB: u64 = 640;

/// What all of a container's processes may use together.
pub fn limit_mib(gib: u32) -> u64 {
    u64::from(gib) * 1024
}

/// What a container with one CUDA process can allocate.
pub fn usable_mib(gib: u32) -> u64 {
    limit_mib(gib).saturating_sub(CONTEXT_MIB)
}
