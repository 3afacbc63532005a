//! Rations the writes of statuses in which only figures of usage or room have changed.
//!
//! Such a share waits here, and not in the controller's queue, so a share with any other change is never behind more
//! than one batch of them.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use gpushare_api::share_status::GpuShareStatus;
use k8s_openapi::jiff::Timestamp;

use crate::watch::Key;

/// The shortest time between two writes of a status in which only memory use has changed.
const USAGE_INTERVAL: Duration = Duration::from_secs(15);
/// The same for a status in which only the room has changed.
const ROOM_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Pacing {
    usage: WriteQueue<10>,
    room: WriteQueue<2>,
}

/// When a changed status may be written.
pub enum Turn {
    Now,
    /// It was written a moment ago. The caller is to ask again.
    TooSoon,
    /// Once [`Pacing::release`] has returned its share.
    Queued,
}

impl Pacing {
    /// `written` is when `old` was.
    pub fn turn(
        &mut self,
        share: &Key,
        old: &GpuShareStatus,
        new: &GpuShareStatus,
        written: Option<Timestamp>,
        now: Timestamp,
    ) -> Turn {
        let (old, new) = (without_room(old), without_room(new));
        let only_room = old == new;
        if without_usage(old) != without_usage(new) {
            return Turn::Now;
        }
        let interval = if only_room { ROOM_INTERVAL } else { USAGE_INTERVAL };
        if written.is_some_and(|written| now < written + interval) {
            return Turn::TooSoon;
        }
        let has_turn = if only_room { self.room.take_turn(share) } else { self.usage.take_turn(share) };
        if has_turn { Turn::Now } else { Turn::Queued }
    }

    /// Begins a batch, and returns the shares whose turn has come.
    pub fn release(&mut self) -> impl Iterator<Item = Key> + use<> {
        self.usage.release().into_iter().chain(self.room.release())
    }
}

fn without_room(status: &GpuShareStatus) -> GpuShareStatus {
    GpuShareStatus {
        // While pods wait, this is part of the cause.
        largest_free_gib: status.largest_free_gib.filter(|_| status.waiting_pods > 0),
        largest_possible_gib: None,
        room_for_pods: None,
        room_limited_by: None,
        quota: None,
        isolated_gpus: None,
        ..status.clone()
    }
}

fn without_usage(mut status: GpuShareStatus) -> GpuShareStatus {
    // A process outside MPS is also in `problem`.
    status.pods.iter_mut().for_each(|pod| (pod.used_mib, pod.peak_mib, pod.busy_percent, pod.mps) = Default::default());
    status
}

/// The controller takes one batch a second.
#[derive(Default)]
struct WriteQueue<const WRITES_PER_BATCH: usize> {
    waiting: VecDeque<Key>,
    is_waiting: HashSet<Key>,
    /// Those whose turn has come in this batch.
    released: HashSet<Key>,
    /// The writes of this batch that no waiting share needed.
    spare: usize,
}

impl<const WRITES_PER_BATCH: usize> WriteQueue<WRITES_PER_BATCH> {
    fn release(&mut self) -> Vec<Key> {
        let keys: Vec<_> = self.waiting.drain(..WRITES_PER_BATCH.min(self.waiting.len())).collect();
        for key in &keys {
            self.is_waiting.remove(key);
        }
        (self.released, self.spare) = (keys.iter().cloned().collect(), WRITES_PER_BATCH - keys.len());
        keys
    }

    /// Whether the share may be written now. If not, a later batch releases it.
    fn take_turn(&mut self, key: &Key) -> bool {
        if self.released.remove(key) {
            return true;
        }
        if self.spare > 0 {
            self.spare -= 1;
            return true;
        }
        if self.is_waiting.insert(key.clone()) {
            self.waiting.push_back(key.clone());
        }
        false
    }
}
