//! Bounds the unconfined work that is queued on one stream. Work cannot be moved once it is launched, so a program that
//! queues seconds of it would otherwise keep the whole GPU for that long after its burst has ended.

use std::{thread, time::Duration};

use crate::{
    SECOND,
    driver::{Event, in_context},
    now,
    streams::Stream,
};

/// A batch is one graph launch, or this many kernels.
const KERNELS_IN_A_BATCH: u32 = 64;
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
        let deadline = if self.is_overdue { 0 } else { now() + MAX_WAIT };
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
        let has_room = unsafe { in_context(stream.context, wait) } == Ok(true);
        self.is_overdue = !has_room && now() >= deadline;
        has_room && is_wanted()
    }

    /// # Safety
    /// The stream has not been destroyed.
    pub unsafe fn add(&mut self, stream: &Stream, is_graph: bool) {
        self.kernels += 1;
        if is_graph || self.kernels == KERNELS_IN_A_BATCH {
            self.kernels = 0;
            self.ends.rotate_left(1);
            let newest = &mut self.ends[MAX_BATCHES - 1];
            // SAFETY: as the caller promises.
            unsafe {
                let event = newest.take().or_else(|| Event::new(stream.context).ok());
                *newest = event.filter(|event| event.record(stream.handle).is_ok());
            }
        }
    }
}
