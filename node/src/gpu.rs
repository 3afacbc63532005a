//! What is fixed about a GPU, and how much of its memory can be shared.

use gpushare_api::compute_limit::Chip;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuInfo {
    pub index: u32,
    /// The number in `/dev/nvidiaN`, which need not be the index.
    pub minor: u32,
    pub driver_version: String,
    pub uuid: String,
    pub model: String,
    pub chip: Chip,
    pub memory_mib: u64,
    /// What the driver keeps for itself.
    pub reserved_mib: u64,
    /// The NUMA node that is nearest to it, if one is.
    pub numa_node: Option<u32>,
    /// The indexes of the machine's other GPUs that it reaches over NVLink.
    pub nvlink_peers: Vec<u32>,
    /// Its driver is too old for shares, so MPS is not used on it.
    pub whole_only: bool,
    /// Why gpushare cannot use it.
    pub unsupported: Option<String>,
}

/// What one MPS server takes.
pub const SERVER_MIB: u64 = 66;
const HEALTH_CHECK_MIB: u64 = 74;
/// For the MPS server and the health check, with a margin.
const OVERHEAD_MIB: u64 = 256;
/// What all of a GPU's MPS servers can take without reducing its shareable memory.
pub const SERVERS_KEPT_BACK_MIB: u64 = OVERHEAD_MIB - HEALTH_CHECK_MIB;

impl GpuInfo {
    /// How events and logs name the GPU.
    pub fn title(&self) -> String {
        format!("GPU {} ({})", self.index, self.uuid)
    }

    /// How much of [`Self::shareable_gib`] is lost to memory that belongs to no allocation.
    pub fn gib_lost_to(&self, external_mib: u64) -> u32 {
        let left = self.memory_mib.saturating_sub(self.reserved_mib + OVERHEAD_MIB + external_mib) / 1024;
        self.shareable_gib().saturating_sub(left as u32)
    }

    /// For how many more MPS servers there is memory, if this much is promised to shares or taken.
    pub fn spare_servers(&self, taken_mib: u64) -> usize {
        (self.memory_mib.saturating_sub(self.reserved_mib + SERVER_MIB + HEALTH_CHECK_MIB + taken_mib) / SERVER_MIB)
            as usize
    }

    pub fn shareable_gib(&self) -> u32 {
        let kept_back = (self.reserved_mib + OVERHEAD_MIB).max(1024);
        (self.memory_mib.saturating_sub(kept_back) / 1024) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_one_gib_is_kept_back() {
        for (memory_mib, reserved_mib, gib) in [(16384, 0, 15), (24576, 300, 23), (143771, 615, 139), (16384, 900, 14)]
        {
            assert_eq!(GpuInfo { memory_mib, reserved_mib, ..GpuInfo::default() }.shareable_gib(), gib);
        }
    }
}
