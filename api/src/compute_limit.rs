//! Which compute limits are safe on which GPU.
//!
//! A compute limit (the manual's *compute cap*) is the percentage of a GPU's streaming multiprocessors (SMs) that one
//! process may use. It changes the number of SMs that CUDA reports to the process. On Hopper, cuBLAS leaves part of a
//! matrix product unwritten for most of those numbers, with no error. [`TESTED`] lists the numbers that gave right
//! answers. Admission, placement and the device plugin all choose their limits from it.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The limit that leaves a process every SM.
pub const NO_LIMIT: u32 = 100;

/// The cuBLAS kernels at fault need this major compute capability or a later one.
const FIRST_AFFECTED_MAJOR: u32 = 9;

/// A kind of GPU on which every limit has been tried, with `e2e/gpu/programs/matrix_products.py`.
struct TestedChip {
    compute_capability: (u32, u32),
    sm_count: u32,
    /// What a process gets under the lowest limits.
    fewest_sms: u32,
    safe_sm_counts: &'static [RangeInclusive<u32>],
}

const TESTED: &[TestedChip] = &[
    // H100 SXM and H200, with cuBLAS 13.1.
    TestedChip {
        compute_capability: (9, 0),
        sm_count: 132,
        fewest_sms: 8,
        safe_sm_counts: &[8..=16, 30..=34, 62..=66, 118..=132],
    },
];

impl TestedChip {
    /// MPS hands out SMs in pairs, and rounds down.
    fn sms_under(&self, percent: u32) -> u32 {
        (self.sm_count / 2 * percent.min(NO_LIMIT) / 100 * 2).max(self.fewest_sms)
    }

    fn is_safe(&self, percent: u32) -> bool {
        self.safe_sm_counts.iter().any(|counts| counts.contains(&self.sms_under(percent)))
    }
}

/// Whether cuBLAS gives right answers under a limit.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Safety {
    Safe,
    Untested,
    Unsafe,
}

/// What decides the limits that are safe on a GPU. The default stands for a GPU of which nothing is known.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Chip {
    /// Major and minor.
    pub compute_capability: Option<(u32, u32)>,
    pub sm_count: Option<u32>,
}

impl Chip {
    pub fn safety(&self, percent: u32) -> Safety {
        match self.tested() {
            _ if percent >= NO_LIMIT || self.is_unaffected() => Safety::Safe,
            Some(tested) if tested.is_safe(percent) => Safety::Safe,
            Some(_) => Safety::Unsafe,
            None => Safety::Untested,
        }
    }

    /// The limit to apply when a share asks for `requested`. On an untested GPU the share's choice stands.
    pub fn limit_for(&self, requested: u32) -> u32 {
        if self.is_unaffected() || (self.compute_capability.is_some() && self.sm_count.is_some()) {
            nearest(requested, |percent| self.safety(percent) != Safety::Unsafe)
        } else {
            limit_for_any_gpu(requested)
        }
    }

    /// The limit to apply when a share asks for none, and the chart's default is `default`. On an untested GPU that
    /// is [`NO_LIMIT`].
    pub fn default_limit(&self, default: u32) -> u32 {
        nearest(default, |percent| self.safety(percent) == Safety::Safe)
    }

    fn is_unaffected(&self) -> bool {
        self.compute_capability.is_some_and(|(major, _)| major < FIRST_AFFECTED_MAJOR)
    }

    fn tested(&self) -> Option<&'static TestedChip> {
        let own = self.compute_capability.zip(self.sm_count)?;
        TESTED.iter().find(|tested| (tested.compute_capability, tested.sm_count) == own)
    }
}

/// The limit to apply while the GPU is not known: one that is safe on every tested GPU.
pub fn limit_for_any_gpu(requested: u32) -> u32 {
    nearest(requested, |percent| TESTED.iter().all(|tested| tested.is_safe(percent)))
}

/// The largest acceptable limit that is not above `requested`, or else the smallest there is.
fn nearest(requested: u32, is_acceptable: impl Fn(u32) -> bool) -> u32 {
    let requested = requested.clamp(1, NO_LIMIT);
    (1..=requested).rev().chain(requested..NO_LIMIT).find(|percent| is_acceptable(*percent)).unwrap_or(NO_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn chip(major: u32, minor: u32, sm_count: u32) -> Chip {
        Chip { compute_capability: Some((major, minor)), sm_count: Some(sm_count) }
    }

    const H100: Chip = chip(9, 0, 132);
    const H100_PCIE: Chip = chip(9, 0, 114);
    const B200: Chip = chip(10, 0, 148);
    const L4: Chip = chip(8, 9, 58);

    #[test]
    fn the_sm_counts_are_those_that_an_h100_reports() {
        let percents = [1, 7, 8, 13, 14, 27, 28, 43, 47, 50, 52, 89, 90, 99, 100];
        let reported = [8, 8, 10, 16, 18, 34, 36, 56, 62, 66, 68, 116, 118, 130, 132];
        assert_eq!(percents.map(|percent| TESTED[0].sms_under(percent)), reported);
    }

    #[test]
    fn an_h100_gets_the_largest_safe_limit_that_is_not_above_the_request() {
        let requests = [1, 13, 14, 22, 25, 43, 47, 50, 89, 90, 100];
        let expected = [1, 13, 13, 13, 25, 27, 47, 50, 51, 90, 100];
        assert_eq!(requests.map(|percent| H100.limit_for(percent)), expected);
        assert_eq!(requests.map(|percent| H100.default_limit(percent)), expected);
        assert_eq!([27, 43].map(|percent| H100.safety(percent)), [Safety::Safe, Safety::Unsafe]);
    }

    #[test]
    fn an_untested_gpu_keeps_a_request_and_has_no_default_limit() {
        for chip in [H100_PCIE, B200] {
            assert_eq!((chip.limit_for(43), chip.default_limit(50)), (43, 100));
            assert_eq!([50, 100].map(|percent| chip.safety(percent)), [Safety::Untested, Safety::Safe]);
        }
    }

    #[test]
    fn a_gpu_before_hopper_keeps_every_limit() {
        for chip in [L4, Chip { sm_count: None, ..L4 }] {
            assert!((1..=100).all(|percent| chip.limit_for(percent) == percent));
            assert!((1..=100).all(|percent| chip.default_limit(percent) == percent));
        }
    }

    #[test]
    fn an_unknown_gpu_could_be_any() {
        for chip in [Chip::default(), Chip { sm_count: None, ..H100 }] {
            assert_eq!((chip.limit_for(43), chip.default_limit(50)), (27, 100));
        }
    }

    /// The chart's warning and the benchmark's plan read this file.
    #[test]
    fn the_chart_lists_the_safe_limits() {
        let listed = include_str!("../../charts/gpushare/files/safe-compute-limits.json");
        let safe: Vec<_> = (1..=100).filter(|percent| limit_for_any_gpu(*percent) == *percent).collect();
        assert_eq!(listed.trim(), format!("{safe:?}"));
    }
}
