//! Works out the compute limit that applies to a share container, whether it is safe, and why it is not the one that
//! was asked for.

use gpushare_api::{
    compute_limit::{NO_LIMIT, Safety},
    names::COMPUTE_LIMIT_ENV,
};
use gpushare_node::{client_env::default_compute_percent, gpu::GpuInfo};

use crate::state::LimitSource;

/// The limit that applies to a container.
#[derive(Clone, Debug, PartialEq)]
pub struct EffectiveLimit {
    pub percent: Option<u32>,
    pub safety: Safety,
    /// Why it is not the one that was asked for, or is not known to be safe.
    pub message: Option<String>,
    /// It holds only while a neighbour is busy.
    pub bursts: bool,
}

impl EffectiveLimit {
    /// The limit of a container that asks to burst, where `self` is its plain cap. cuBLAS is told of every SM in a process
    /// that bursts, so any limit is safe.
    pub fn with_burst(self, source: LimitSource, can_burst: bool) -> Self {
        if !can_burst {
            let reasons =
                ["a process cannot burst, as the pod's events explain".to_owned()].into_iter().chain(self.message);
            return Self { message: Some(Vec::from_iter(reasons).join("; ")), ..self };
        }
        let percent = if let LimitSource::Share { requested, .. } = source { Some(requested) } else { self.percent };
        Self { percent, safety: Safety::Safe, message: None, bursts: true }
    }
}

/// `reported` is the limit in the GpuNode: a container keeps the default that it was allocated with, whatever the
/// chart's default or this plugin's choice would be now.
pub fn effective(
    source: LimitSource,
    reported: Option<u32>,
    chart_default: u32,
    gib: u32,
    gpu: &GpuInfo,
) -> EffectiveLimit {
    let (percent, difference) = match source {
        LimitSource::Default => {
            let current = default_compute_percent(chart_default, gib, gpu);
            let percent = reported.unwrap_or(current);
            (Some(percent), (percent == current).then(|| why_not_the_default(percent, chart_default, gpu)).flatten())
        }
        LimitSource::Share { requested, percent } => (Some(percent), why_not_the_request(percent, requested, gpu)),
        LimitSource::Container(percent) => (percent, Some(format!("the container sets {COMPUTE_LIMIT_ENV} itself"))),
    };
    let safety = match percent {
        Some(percent) => gpu.chip.safety(percent),
        None if (1..NO_LIMIT).all(|percent| gpu.chip.safety(percent) == Safety::Safe) => Safety::Safe,
        None => Safety::Untested,
    };
    let reasons = Vec::from_iter(difference.into_iter().chain(warning(safety, percent)));
    EffectiveLimit { percent, safety, message: (!reasons.is_empty()).then(|| reasons.join("; ")), bursts: false }
}

fn why_not_the_default(percent: u32, chart_default: u32, gpu: &GpuInfo) -> Option<String> {
    let why = match gpu.chip.safety(chart_default) {
        Safety::Safe => "is less than the share's part of the GPU's memory",
        Safety::Untested => "is untested on this GPU, and could make cuBLAS give wrong results",
        Safety::Unsafe => "would make cuBLAS give wrong results on this GPU",
    };
    (percent != chart_default).then(|| format!("the chart's default of {chart_default} % {why}"))
}

fn why_not_the_request(percent: u32, requested: u32, gpu: &GpuInfo) -> Option<String> {
    let place = match gpu.chip.safety(requested) {
        Safety::Unsafe => "this GPU",
        _ => "some GPUs, and the pod's GPU was not known when it was bound",
    };
    (percent != requested).then(|| format!("the share's {requested} % would make cuBLAS give wrong results on {place}"))
}

fn warning(safety: Safety, percent: Option<u32>) -> Option<String> {
    Some(match (safety, percent) {
        (Safety::Safe, _) => return None,
        (_, None) => "its value cannot be checked, and most caps can make cuBLAS give wrong results on this GPU: \
                      use the share's computeLimitPercent instead"
            .into(),
        (Safety::Untested, Some(percent)) => format!(
            "a compute cap of {percent} % is untested on this GPU, and could make cuBLAS give wrong results with no \
             error: compare your model's answers with and without it, or replace the pod with one that sets no cap"
        ),
        (Safety::Unsafe, Some(percent)) => format!(
            "a compute cap of {percent} % makes cuBLAS give wrong results on this GPU, with no error: replace the pod, \
             with no {COMPUTE_LIMIT_ENV} in its manifest, and it gets a safe cap"
        ),
    })
}

#[cfg(test)]
mod tests {
    use gpushare_api::compute_limit::Chip;

    use super::*;
    use crate::fixtures::gpu_info;

    fn gpu_with(major: u32, sm_count: u32) -> GpuInfo {
        GpuInfo { chip: Chip { compute_capability: Some((major, 0)), sm_count: Some(sm_count) }, ..gpu_info(0) }
    }

    #[test]
    fn the_default_cap_grows_with_a_large_share() {
        assert_eq!([1, 7, 8, 15].map(|gib| default_compute_percent(50, gib, &gpu_info(0))), [50, 50, 100, 100]);
        assert_eq!([1, 2, 4].map(|gib| default_compute_percent(12, gib, &gpu_info(0))), [12, 25, 50]);
    }

    #[test]
    fn the_default_cap_is_safe_on_its_card() {
        let gpus = [gpu_with(8, 108), gpu_with(9, 132), gpu_with(9, 114), gpu_with(10, 148)];
        assert_eq!(gpus.each_ref().map(|gpu| default_compute_percent(43, 1, gpu)), [43, 27, 100, 100]);
        assert_eq!(gpus.each_ref().map(|gpu| default_compute_percent(43, 6, gpu)), [43, 50, 100, 100]);
    }

    #[test]
    fn a_container_that_bursts_has_the_limit_that_it_asked_for_and_one_that_cannot_has_the_safe_cap() {
        let source = LimitSource::Share { requested: 76, percent: 51 };
        let limit = |can_burst| effective(source, None, 50, 4, &gpu_with(9, 132)).with_burst(source, can_burst);
        assert_eq!(
            limit(true),
            EffectiveLimit { percent: Some(76), safety: Safety::Safe, message: None, bursts: true }
        );
        assert_eq!((limit(false).percent, limit(false).bursts), (Some(51), false));
        assert!(limit(false).message.unwrap().starts_with("a process cannot burst"));
    }

    #[test]
    fn a_cap_that_differs_or_is_not_safe_says_why() {
        use Safety::*;
        let (a100, h100, pcie) = (gpu_with(8, 108), gpu_with(9, 132), gpu_with(9, 114));
        let share = |requested, percent| LimitSource::Share { requested, percent };
        for (source, reported, gpu, percent, safety, says) in [
            (LimitSource::Default, None, &h100, Some(50), Safe, None),
            (LimitSource::Default, None, &pcie, Some(100), Safe, Some("default of 50 % is untested")),
            (LimitSource::Default, Some(50), &pcie, Some(50), Untested, Some("cap of 50 % is untested")),
            (LimitSource::Default, Some(33), &h100, Some(33), Unsafe, Some("replace the pod")),
            (share(43, 43), None, &a100, Some(43), Safe, None),
            (share(43, 27), None, &a100, Some(27), Safe, Some("GPU was not known")),
            (share(43, 27), None, &h100, Some(27), Safe, Some("43 % would make cuBLAS give wrong results on this")),
            (share(43, 43), None, &h100, Some(43), Unsafe, Some("replace the pod")),
            (share(43, 43), None, &pcie, Some(43), Untested, Some("compare your model's answers")),
            (LimitSource::Container(Some(43)), None, &h100, Some(43), Unsafe, Some("itself; a compute cap of 43 %")),
            (LimitSource::Container(None), Some(50), &h100, None, Untested, Some("cannot be checked")),
            (LimitSource::Container(None), None, &a100, None, Safe, Some("itself")),
        ] {
            let found = effective(source, reported, 50, 4, gpu);
            assert_eq!((found.percent, found.safety), (percent, safety), "{source:?} on {:?}", gpu.chip);
            assert_eq!(found.message.is_some(), says.is_some(), "{found:?}");
            assert!(found.message.iter().zip(says).all(|(message, says)| message.contains(says)), "{found:?}");
        }
    }
}
