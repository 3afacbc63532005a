//! Talks to the driver: NVML, the MPS control program, and CUDA for the health check.

pub(crate) mod mps;
pub(crate) mod nvml;
pub mod probe;

use gpushare_api::compute_limit::Chip;

/// What never changes about a GPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    pub index: u32,
    /// The number in `/dev/nvidiaN`, which need not be the index.
    pub minor: u32,
    pub uuid: String,
    pub model: String,
    pub chip: Chip,
    pub memory_mib: u64,
    /// What the driver keeps for itself.
    pub reserved_mib: u64,
    /// Why gpushare cannot use it.
    pub unfit: Option<String>,
}

/// For the MPS server (66 MiB) and the health check (74 MiB), with a margin.
const OURS_MIB: u64 = 256;

impl Card {
    pub fn shareable_gib(&self) -> u32 {
        let kept_back = (self.reserved_mib + OURS_MIB).max(1024);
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
            assert_eq!(Card { memory_mib, reserved_mib, ..Card::default() }.shareable_gib(), gib);
        }
    }
}
