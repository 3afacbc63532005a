//! Decides when usage figures alone may be written, so that all nodes together write them at a bounded rate.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use gpushare_api::GpuNode;
use kube::{Api, api::ListParams};
use tokio::time::Instant;
use tracing::warn;

const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// For the whole cluster.
const MAX_WRITES_PER_SECOND: u64 = 10;
/// How long a count of the cluster's GpuNodes is used.
const COUNT_LIFETIME: Duration = Duration::from_secs(600);

pub struct UsagePacing {
    /// From 0 to 1, and different on each node, so that nodes that start together do not write together.
    phase: f64,
    interval: Duration,
    next_count: Instant,
    next_write: Instant,
}

impl UsagePacing {
    pub fn new(node: &str, now: Instant) -> Self {
        let mut hasher = DefaultHasher::new();
        node.hash(&mut hasher);
        let phase = hasher.finish() as f64 / u64::MAX as f64;
        Self { phase, interval: MIN_INTERVAL, next_count: now, next_write: now }
    }

    /// Counts the GpuNodes again if that is due. The API server sends one of them, and the number of the rest.
    pub async fn refresh(&mut self, api: &Api<GpuNode>, now: Instant) {
        if now >= self.next_count {
            match api.list_metadata(&ListParams::default().limit(1)).await {
                Ok(list) => self.set_nodes(1 + list.metadata.remaining_item_count.unwrap_or(0).unsigned_abs(), now),
                Err(error) => warn!("counting the cluster's GpuNodes: {error}"),
            }
        }
    }

    fn set_nodes(&mut self, nodes: u64, now: Instant) {
        let interval = MIN_INTERVAL.max(Duration::from_secs(nodes.div_ceil(MAX_WRITES_PER_SECOND)));
        let longer_by = interval.saturating_sub(self.interval);
        self.next_write = self.next_write.clamp(now, now + interval) + longer_by.mul_f64(self.phase);
        (self.interval, self.next_count) = (interval, now + COUNT_LIFETIME);
    }

    /// The time between two writes, if the cluster is so large that it is longer than usual.
    pub fn slow_interval(&self) -> Option<Duration> {
        Some(self.interval).filter(|interval| *interval > MIN_INTERVAL)
    }

    /// Takes the turn to write, or says when it comes.
    pub fn take_turn(&mut self, now: Instant) -> Result<(), Instant> {
        if now < self.next_write {
            return Err(self.next_write);
        }
        self.next_write = now + self.interval;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the nodes write in each second, if all start together and always have new figures.
    fn writes_by_second(nodes: u64, seconds: u64) -> Vec<usize> {
        let start = Instant::now();
        let mut all: Vec<_> = (0..nodes).map(|number| UsagePacing::new(&format!("node-{number}"), start)).collect();
        all.iter_mut().for_each(|pacing| pacing.set_nodes(nodes, start));
        let mut writes = |now| all.iter_mut().filter_map(|pacing| pacing.take_turn(now).ok()).count();
        (0..seconds).map(|second| writes(start + Duration::from_secs(second))).collect()
    }

    #[test]
    fn a_small_cluster_writes_at_once_and_then_every_five_seconds() {
        assert_eq!(writes_by_second(50, 7), [50, 0, 0, 0, 0, 50, 0]);
    }

    #[test]
    fn a_thousand_nodes_each_write_in_turn() {
        let writes = writes_by_second(1000, 300);
        assert_eq!(writes.iter().sum::<usize>(), 3000);
        assert!(writes.chunks(10).all(|ten_seconds| ten_seconds.iter().sum::<usize>() <= 150), "{writes:?}");
    }
}
