//! Rations the writes of statuses in which only figures of usage or room have changed.
//!
//! Such a share waits here, and not in the controller's queue, so a share with any other change is never behind more
//! than one batch of them.

use std::collections::{HashSet, VecDeque};

use crate::watch::Key;

/// The controller takes one batch a second.
#[derive(Default)]
pub struct WriteQueue<const WRITES_PER_BATCH: usize> {
    waiting: VecDeque<Key>,
    is_waiting: HashSet<Key>,
    /// Those whose turn has come in this batch.
    released: HashSet<Key>,
    /// The writes of this batch that no waiting share needed.
    spare: usize,
}

impl<const WRITES_PER_BATCH: usize> WriteQueue<WRITES_PER_BATCH> {
    /// Begins a batch, and returns the shares whose turn has come.
    pub fn release(&mut self) -> Vec<Key> {
        let keys: Vec<_> = self.waiting.drain(..WRITES_PER_BATCH.min(self.waiting.len())).collect();
        for key in &keys {
            self.is_waiting.remove(key);
        }
        (self.released, self.spare) = (keys.iter().cloned().collect(), WRITES_PER_BATCH - keys.len());
        keys
    }

    /// Whether the share may be written now. If not, a later batch releases it.
    pub fn take_turn(&mut self, key: &Key) -> bool {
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
