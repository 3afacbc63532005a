//! The figures that follow from a share's size.

use crate::gpu::Card;

/// What one CUDA context takes out of a share with no compute cap: 516 MiB on an H200, 640 once PyTorch has loaded
/// its kernels.
const CONTEXT_MIB: u64 = 640;

pub fn limit_mib(gib: u32) -> u64 {
    u64::from(gib) * 1024
}

/// What a container with one CUDA process can allocate.
pub fn usable_mib(gib: u32) -> u64 {
    limit_mib(gib).saturating_sub(CONTEXT_MIB)
}

/// [`usable_mib`] as a fraction of the card, rounded down, for engines that size themselves by one.
pub fn usable_fraction(gib: u32, card: &Card) -> String {
    format!("0.{:04}", usable_mib(gib) * 10_000 / card.memory_mib)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::card;

    #[test]
    fn a_container_is_told_what_it_can_really_use() {
        assert_eq!((usable_mib(4), usable_fraction(4, &card(0)).as_str()), (3456, "0.2109"));
        assert_eq!((usable_mib(1), usable_fraction(1, &card(0)).as_str()), (384, "0.0234"));
    }
}
