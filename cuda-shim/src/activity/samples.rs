//! Decides when to sample, and gathers the samples into windows. Nothing here does I/O.
//!
//! Time is cut into slots, with one sample in each. Its instant within the slot varies, so that periodic work is not
//! always caught in the same phase. It is the same for every process, so the node can tell when any of a container's
//! processes had work.

use crate::SECOND;

/// As in `node/src/activity/protocol.rs`.
const SLOT: u64 = SECOND / 100;
const WINDOW_SLOTS: u64 = 32;
/// A sample that comes late, as under a CPU limit, also stands for up to this many slots that were missed.
const MAX_MISSED_SLOTS: u64 = 100;

#[derive(Debug, PartialEq)]
pub struct Window {
    pub number: u64,
    /// A bit for each slot.
    pub busy: u32,
}

pub struct Samples {
    /// None during a pause.
    next_slot: Option<u64>,
    window: Option<Window>,
}

/// Multiples of the golden ratio would be periodic too, so this mixes the bits as SplitMix64 does.
fn instant(slot: u64) -> u64 {
    let mix = |bits: u64, factor: u64| (bits ^ (bits >> 30)).wrapping_mul(factor);
    slot * SLOT + (mix(mix(slot, 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb) >> 32) % SLOT
}

fn first_slot_after(now: u64) -> u64 {
    now / SLOT + u64::from(instant(now / SLOT) <= now)
}

impl Samples {
    pub const fn new() -> Self {
        Self { next_slot: None, window: None }
    }

    pub fn next_instant(&mut self, now: u64) -> u64 {
        instant(*self.next_slot.get_or_insert_with(|| first_slot_after(now)))
    }

    /// Returns the windows that are complete.
    pub fn record(&mut self, now: u64, is_busy: bool) -> Vec<Window> {
        let end = first_slot_after(now);
        let start = self.next_slot.replace(end).unwrap_or(end).max(end.saturating_sub(MAX_MISSED_SLOTS + 1));
        let mut complete = Vec::new();
        for slot in start..end {
            let number = slot / WINDOW_SLOTS;
            complete.extend(self.window.take_if(|window| window.number != number));
            self.window.get_or_insert(Window { number, busy: 0 }).busy |= u32::from(is_busy) << (slot % WINDOW_SLOTS);
        }
        complete
    }

    /// Returns the incomplete window.
    pub fn take(&mut self) -> Vec<Window> {
        self.window.take().into_iter().collect()
    }

    /// As `take`. The slots until the next call of `next_instant` are not counted as missed.
    pub fn pause(&mut self) -> Vec<Window> {
        self.next_slot = None;
        self.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy_slots(windows: &[Window]) -> u32 {
        windows.iter().map(|window| window.busy.count_ones()).sum()
    }

    #[test]
    fn work_of_any_period_is_measured_within_three_points_in_a_minute() {
        for period in [SLOT / 7, SLOT / 2, SLOT, SLOT + 1000, 2 * SLOT, 10 * SLOT] {
            for percent in [10, 50, 90] {
                let (mut samples, mut now, mut windows) = (Samples::new(), 12_345 * SECOND, Vec::new());
                for _ in 0..6000 {
                    now = samples.next_instant(now);
                    windows.extend(samples.record(now, now % period < period * percent / 100));
                }
                windows.extend(samples.take());
                let measured = u64::from(busy_slots(&windows)) / 60;
                assert!(measured.abs_diff(percent) <= 3, "{measured} % for {percent} % of {period} ns");
            }
        }
    }

    #[test]
    fn a_late_sample_stands_for_the_missed_ones_but_not_for_a_pause_or_a_long_stop() {
        for (late_slots, pauses, expected) in [(0, false, 1), (40, false, 41), (5000, false, 101), (40, true, 1)] {
            let mut samples = Samples::new();
            let slot = samples.next_instant(1000 * SECOND) / SLOT + late_slots;
            if pauses {
                samples.pause();
                samples.next_instant(instant(slot) - 1);
            }
            let mut windows = samples.record(instant(slot), true);
            windows.extend(samples.take());
            assert_eq!(busy_slots(&windows), expected);
        }
    }
}
