//! The GpuNode's condition `Sharing`: whether the node's driver can share its GPUs, and what is known against it.

use gpushare_api::{
    condition::Verdict,
    driver::{OLDEST_TESTED, Support, too_old},
    reason::SharingReason,
};

use crate::state::State;

/// The major compute capabilities of the Blackwell GPUs.
const BLACKWELL: std::ops::RangeInclusive<u32> = 10..=12;

/// `None` until the driver has been found.
pub fn verdict(state: &State) -> Option<Verdict> {
    let version = state.driver.as_ref()?.as_ref().ok()?;
    let mut gpus = state.gpus.values().map(|gpu| &gpu.info);
    let blackwell = gpus.find(|gpu| gpu.chip.compute_capability.is_some_and(|(major, _)| BLACKWELL.contains(&major)));
    let untested = format!("Shares are untested on NVIDIA driver {version}: install driver {OLDEST_TESTED} or later.");
    Some(match (Support::of(version), blackwell) {
        (Support::TooOld, _) => {
            Verdict::no(SharingReason::DriverTooOld, format!("{}. Only whole GPUs are offered.", too_old(version)))
        }
        (support, Some(gpu)) => {
            let faults = format!(
                "The {} is a Blackwell GPU. There cuBLAS 12.8 to 13.1 can give wrong results while another kernel \
                 runs, so build share pods' images with CUDA 13.2 or later. cuDNN's attention has been reported to \
                 hang under MPS.",
                gpu.model
            );
            let message = if support == Support::Untested { format!("{faults} {untested}") } else { faults };
            Verdict::yes(SharingReason::KnownFaults, message)
        }
        (Support::Untested, None) => Verdict::yes(SharingReason::UntestedDriver, untested),
        (Support::Supported, None) => {
            Verdict::yes(SharingReason::Supported, format!("NVIDIA driver {version} can share GPUs."))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::serving;

    #[test]
    fn an_old_driver_and_a_blackwell_gpu_are_named() {
        for (version, major, holds, reason, words) in [
            ("550.163.01", 9, false, "DriverTooOld", "550.163.01 is too old"),
            ("570.86.15", 9, true, "UntestedDriver", "570.86.15"),
            ("570.86.15", 10, true, "KnownFaults", "untested on NVIDIA driver 570.86.15"),
            ("595.45.04", 12, true, "KnownFaults", "CUDA 13.2"),
            ("580.178.04", 9, true, "Supported", "580.178.04"),
        ] {
            let mut state = State { driver: Some(Ok(version.into())), ..serving(2, vec![]) };
            state.gpus.get_mut(&1).unwrap().info.chip.compute_capability = Some((major, 0));
            let found = verdict(&state).unwrap();
            assert_eq!((found.holds, found.reason), (holds, reason));
            assert!(found.message.contains(words), "{}", found.message);
        }
    }
}
