//! Confines a single kernel: launches it on a stream of the partition, between two events that keep its place in the
//! program's stream.

use std::sync::Arc;

use super::partition::Partition;
use crate::{
    driver::{self, Event, Handle, Result, Status, check, output},
    streams::Stream,
};

const NON_BLOCKING: u32 = 1;

/// Each of the program's streams has its own, so that none waits for another's work.
pub struct ConfinedStream {
    handle: Handle,
    before: Event,
    after: Event,
    /// Dropped last.
    pub partition: Arc<Partition>,
}

impl ConfinedStream {
    /// # Safety
    /// The stream has not been destroyed, and is of the primary context.
    pub unsafe fn new(stream: &Stream, partition: Arc<Partition>) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe {
            let in_use = partition.lock();
            let (before, after) = (Event::new(stream.owners.context)?, Event::new(partition.context)?);
            let priority = output(|priority| driver::cuStreamGetPriority(stream.handle, priority))?;
            let create = |made: &mut _| driver::cuGreenCtxStreamCreate(made, partition.green, NON_BLOCKING, priority);
            let handle = driver::in_context(stream.owners.context, || output(create))?;
            drop(in_use);
            Ok(Self { handle, before, after, partition })
        }
    }

    /// Returns whether the kernel was launched.
    ///
    /// # Safety
    /// `stream` is the one that this was made for, and has not been destroyed.
    pub unsafe fn launch(&self, stream: &Stream, on_stream: &dyn Fn(Handle) -> Status) -> bool {
        let _in_use = self.partition.lock();
        // SAFETY: as the caller promises.
        unsafe {
            let ordered = self.before.record(stream.handle).and_then(|()| self.before.hold_back(self.handle));
            let is_launched = ordered.and_then(|()| check(on_stream(self.handle))).is_ok();
            if is_launched && self.after.record(self.handle).and_then(|()| self.after.hold_back(stream.handle)).is_err()
            {
                // The program's next work must not overtake the kernel.
                let _ = driver::in_context(stream.owners.context, || driver::cuStreamSynchronize(self.handle));
            }
            is_launched
        }
    }
}

impl Drop for ConfinedStream {
    fn drop(&mut self) {
        let _in_use = self.partition.lock();
        // SAFETY: the stream is ours. The driver lets its work finish.
        let _ = unsafe { driver::cuStreamDestroy_v2(self.handle) };
    }
}
