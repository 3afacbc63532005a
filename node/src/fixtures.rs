//! Plain data for the unit tests.

use proptest::test_runner::{Config, RngSeed};

use crate::{
    allocation::{Allocation, AllocationId, Owner},
    gpu::GpuInfo,
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// A GPU of 16 GiB.
pub fn gpu_info() -> GpuInfo {
    GpuInfo {
        uuid: "GPU-0".into(),
        model: "Test GPU".into(),
        memory_mib: 16384,
        driver_version: "580.178.04".into(),
        ..GpuInfo::default()
    }
}

/// The container `model` of a workload.
pub fn allocation(workload: &str, memory_gib: Option<u32>) -> Allocation {
    let id = AllocationId { workload: workload.into(), container: "model".into() };
    let pipe_dir = workload.bytes().map(u32::from).sum();
    Allocation { id, memory_gib, pipe_dir, template: workload.into(), restarts: true, ..Allocation::default() }
}

/// The run `c` of a workload's container.
pub fn owner(workload: &str) -> Owner {
    Owner { workload: workload.into(), container_id: "c".into(), container: None }
}
