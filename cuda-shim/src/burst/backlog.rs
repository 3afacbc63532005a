//! Bounds the unconfined work that is queued on one stream. Work cannot be moved once it is launched, so a program that
//! queues seconds of it would otherwise keep the whole GPU for that long after its burst has ended.

use std::{thread, time::Duration};

use crate::{
    SECOND,
    driver::{Event, in_context},
    now,
    streams::Stream,
};

/// A batch is one graph launch, or as many kernels as run in about this time.
const BATCH_TIME: u64 = SECOND / 200;
const MAX_KERNELS_IN_A_BATCH: u32 = 64;
const MAX_BATCHES: usize = 3;
/// A kernel may be waiting for something that the program will do only after this launch.
const MAX_WAIT: u64 = SECOND;
const POLL_INTERVAL: Duration = Duration::from_micros(50);

#[derive(Default)]
pub struct Backlog {
    /// An event after each of the latest batches, the oldest first.
    ends: [Option<Event>; MAX_BATCHES],
    /// In the batch that is being filled.
    kernels: u32,
    /// 0 at first, which counts as 1.
    batch_size: u32,
    /// The oldest batch has been waited for in vain.
    is_overdue: bool,
}

impl Backlog {
    /// Waits, while `is_wanted`, until a launch may be added. Returns whether it may.
    ///
    /// # Safety
    /// The stream has not been destroyed.
    pub unsafe fn wait_for_room(&mut self, stream: &Stream, is_wanted: impl Fn() -> bool) -> bool {
        let Some(oldest) = self.ends[0].as_ref().filter(|_| self.kernels == 0) else { return true };
        let began = now();
        let deadline = if self.is_overdue { 0 } else { began + MAX_WAIT };
        let wait = || {
            while oldest.is_pending() {
                if now() >= deadline || !is_wanted() {
                    return Ok(false);
                }
                thread::sleep(POLL_INTERVAL);
            }
            Ok(true)
        };
        // SAFETY: as the caller promises.
        let has_room = unsafe { in_context(stream.owners.context, wait) } == Ok(true);
        if has_room && !self.is_overdue {
            self.batch_size = next_batch_size(self.batch_size, now() - began);
        }
        self.is_overdue = !has_room && now() >= deadline;
        has_room && is_wanted()
    }

    /// # Safety
    /// The stream has not been destroyed.
    pub unsafe fn add(&mut self, stream: &Stream, is_graph: bool) {
        self.kernels += 1;
        if is_graph || self.kernels >= self.batch_size {
            self.kernels = 0;
            self.ends.rotate_left(1);
            let newest = &mut self.ends[MAX_BATCHES - 1];
            // SAFETY: as the caller promises.
            unsafe {
                let event = newest.take().or_else(|| Event::new(stream.owners.context).ok());
                *newest = event.filter(|event| event.record(stream.handle).is_ok());
            }
        }
    }
}

/// While the queue is full, a launch waits for as long as one batch runs.
fn next_batch_size(size: u32, waited: u64) -> u32 {
    let fitting = (u64::from(size.max(1)) * BATCH_TIME / waited.max(1)).try_into().unwrap_or(u32::MAX);
    fitting.clamp(1, (size + size / 4 + 1).min(MAX_KERNELS_IN_A_BATCH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_settles_at_five_ms_of_kernels_from_any_size() {
        for (microseconds, expected) in [(0, 64), (10, 64), (500, 10), (2_000, 2), (100_000, 1)] {
            for start in [0, MAX_KERNELS_IN_A_BATCH] {
                let size = (0..30).fold(start, |size, _| next_batch_size(size, u64::from(size) * microseconds * 1000));
                assert_eq!(size, expected, "kernels of {microseconds} µs, from {start}");
            }
        }
    }
}
