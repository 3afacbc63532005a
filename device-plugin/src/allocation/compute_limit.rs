//! The compute limit of a share container: the default that Allocate gives it, and how the one in force is reported.

use gpushare_api::{
    compute_limit::{NO_LIMIT, Safety},
    names::COMPUTE_LIMIT_ENV,
};

use crate::gpu::Card;

/// Where a container's limit comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Source {
    /// Its pod sets none, so Allocate's applies.
    #[default]
    Default,
    /// Its share asks for `requested`, and admission or placement has made that `percent`.
    Share { requested: u32, percent: u32 },
    /// Its own `env`. `None`: the value is not a whole percentage that stands in the pod.
    Container(Option<u32>),
}

/// The limit that applies to a container.
#[derive(Clone, Debug, PartialEq)]
pub struct InForce {
    pub percent: Option<u32>,
    pub safety: Safety,
    /// Why it is not the one that was asked for, or is not known to be safe.
    pub message: Option<String>,
}

/// The steps by which the default grows for a large share.
const STEPS: [u32; 3] = [25, 50, NO_LIMIT];

/// The limit of a share that sets none: safe on the card, and never less than the share's fraction of its memory.
pub fn default_percent(chart_default: u32, gib: u32, card: &Card) -> u32 {
    let fraction = (100 * gib).div_ceil(card.shareable_gib().max(1));
    let mut candidates = [chart_default].into_iter().chain(STEPS).map(|percent| card.chip.default_limit(percent));
    candidates.find(|percent| *percent >= fraction).unwrap_or(NO_LIMIT)
}

/// `reported` is the limit in the GpuNode: a container keeps the default that it was allocated with, whatever the
/// chart's default or this plugin's choice would be now.
pub fn in_force(source: Source, reported: Option<u32>, chart_default: u32, gib: u32, card: &Card) -> InForce {
    let (percent, difference) = match source {
        Source::Default => {
            let current = default_percent(chart_default, gib, card);
            let percent = reported.unwrap_or(current);
            (Some(percent), (percent == current).then(|| why_not_the_default(percent, chart_default, card)).flatten())
        }
        Source::Share { requested, percent } => (Some(percent), why_not_the_request(percent, requested, card)),
        Source::Container(percent) => (percent, Some(format!("the container sets {COMPUTE_LIMIT_ENV} itself"))),
    };
    let safety = match percent {
        Some(percent) => card.chip.safety(percent),
        None if (1..NO_LIMIT).all(|percent| card.chip.safety(percent) == Safety::Safe) => Safety::Safe,
        None => Safety::Untested,
    };
    let reasons = Vec::from_iter(difference.into_iter().chain(warning(safety, percent)));
    InForce { percent, safety, message: (!reasons.is_empty()).then(|| reasons.join("; ")) }
}

fn why_not_the_default(percent: u32, chart_default: u32, card: &Card) -> Option<String> {
    let why = match card.chip.safety(chart_default) {
        Safety::Safe => "is less than the share's part of the GPU's memory",
        Safety::Untested => "is untested on this GPU, and could make cuBLAS give wrong results",
        Safety::Unsafe => "would make cuBLAS give wrong results on this GPU",
    };
    (percent != chart_default).then(|| format!("the chart's default of {chart_default} % {why}"))
}

fn why_not_the_request(percent: u32, requested: u32, card: &Card) -> Option<String> {
    let place = match card.chip.safety(requested) {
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
    use crate::fixtures::card;

    fn card_of(major: u32, sm_count: u32) -> Card {
        Card { chip: Chip { compute_capability: Some((major, 0)), sm_count: Some(sm_count) }, ..card(0) }
    }

    #[test]
    fn the_default_cap_grows_with_a_large_share() {
        assert_eq!([1, 7, 8, 15].map(|gib| default_percent(50, gib, &card(0))), [50, 50, 100, 100]);
        assert_eq!([1, 2, 4].map(|gib| default_percent(12, gib, &card(0))), [12, 25, 50]);
    }

    #[test]
    fn the_default_cap_is_safe_on_its_card() {
        let cards = [card_of(8, 108), card_of(9, 132), card_of(9, 114), card_of(10, 148)];
        assert_eq!(cards.each_ref().map(|card| default_percent(43, 1, card)), [43, 27, 100, 100]);
        assert_eq!(cards.each_ref().map(|card| default_percent(43, 6, card)), [43, 50, 100, 100]);
    }

    #[test]
    fn a_cap_that_differs_or_is_not_safe_says_why() {
        use Safety::*;
        let (a100, h100, pcie) = (card_of(8, 108), card_of(9, 132), card_of(9, 114));
        let share = |requested, percent| Source::Share { requested, percent };
        for (source, reported, card, percent, safety, says) in [
            (Source::Default, None, &h100, Some(50), Safe, None),
            (Source::Default, None, &pcie, Some(100), Safe, Some("default of 50 % is untested")),
            (Source::Default, Some(50), &pcie, Some(50), Untested, Some("cap of 50 % is untested")),
            (Source::Default, Some(33), &h100, Some(33), Unsafe, Some("replace the pod")),
            (share(43, 43), None, &a100, Some(43), Safe, None),
            (share(43, 27), None, &a100, Some(27), Safe, Some("GPU was not known")),
            (share(43, 27), None, &h100, Some(27), Safe, Some("43 % would make cuBLAS give wrong results on this")),
            (share(43, 43), None, &h100, Some(43), Unsafe, Some("replace the pod")),
            (share(43, 43), None, &pcie, Some(43), Untested, Some("compare your model's answers")),
            (Source::Container(Some(43)), None, &h100, Some(43), Unsafe, Some("itself; a compute cap of 43 %")),
            (Source::Container(None), Some(50), &h100, None, Untested, Some("cannot be checked")),
            (Source::Container(None), None, &a100, None, Safe, Some("itself")),
        ] {
            let found = in_force(source, reported, 50, 4, card);
            assert_eq!((found.percent, found.safety), (percent, safety), "{source:?} on {:?}", card.chip);
            assert_eq!(found.message.is_some(), says.is_some(), "{found:?}");
            assert!(found.message.iter().zip(says).all(|(message, says)| message.contains(says)), "{found:?}");
        }
    }
}
