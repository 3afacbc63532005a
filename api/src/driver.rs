//! Which NVIDIA drivers can share a GPU.

/// Up to 555 the MPS daemon has no multi-user mode that works with the pipe directory alone.
const OLDEST_TRIED: u32 = 560;
/// The oldest release on which shares are known to work.
pub const OLDEST_TESTED: u32 = 580;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Support {
    /// Only whole GPUs work.
    TooOld,
    /// Shares are offered if the health check passes.
    Untested,
    Supported,
}

impl Support {
    /// Of a version such as `550.163.01`.
    pub fn of(version: &str) -> Self {
        match version.split('.').next().and_then(|release| release.parse::<u32>().ok()) {
            Some(..OLDEST_TRIED) => Self::TooOld,
            Some(OLDEST_TESTED..) => Self::Supported,
            _ => Self::Untested,
        }
    }
}

/// What users are told of a driver that is [`Support::TooOld`].
pub fn too_old(version: &str) -> String {
    format!(
        "NVIDIA driver {version} is too old for shares, because its MPS daemon cannot serve pods of different users: \
         install driver {OLDEST_TESTED} or later"
    )
}

#[cfg(test)]
mod tests {
    use super::{Support::*, *};

    #[test]
    fn a_driver_is_judged_by_its_release() {
        let versions = ["470.256.02", "535.261.03", "555.58", "560.35.03", "575.57.08", "580.178.04", "1000.1", ""];
        assert_eq!(
            versions.map(Support::of),
            [TooOld, TooOld, TooOld, Untested, Untested, Supported, Supported, Untested]
        );
    }
}
