//! Limits each pod's use of the node's socket, so that no pod can crowd out another's sidecar.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// A sidecar keeps one connection and opens at most another every five seconds.
const MAX_OPEN: usize = 8;
const MAX_PER_SECOND: u32 = 20;

/// Counts as an open connection until it is dropped.
pub type Permit = Arc<()>;

struct PodConnections {
    open: Permit,
    second_began: Instant,
    this_second: u32,
}

#[derive(Default)]
pub struct RateLimiter(HashMap<String, PodConnections>);

impl RateLimiter {
    pub fn try_acquire(&mut self, pod_uid: &str, now: Instant) -> Option<Permit> {
        let is_current = |pod: &PodConnections| now - pod.second_began < Duration::from_secs(1);
        if !self.0.contains_key(pod_uid) {
            self.0.retain(|_, pod| is_current(pod) || Arc::strong_count(&pod.open) > 1);
        }
        let fresh = || PodConnections { open: Permit::default(), second_began: now, this_second: 0 };
        let pod = self.0.entry(pod_uid.into()).or_insert_with(fresh);
        if !is_current(pod) {
            (pod.second_began, pod.this_second) = (now, 0);
        }
        pod.this_second += 1;
        (pod.this_second <= MAX_PER_SECOND && Arc::strong_count(&pod.open) <= MAX_OPEN).then(|| pod.open.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_hoards_connections_harms_only_itself() {
        let (mut limiter, now) = (RateLimiter::default(), Instant::now());
        let mut open: Vec<_> = (0..10).filter_map(|_| limiter.try_acquire("a", now)).collect();
        assert_eq!(open.len(), MAX_OPEN);
        assert!(limiter.try_acquire("b", now).is_some());
        open.pop();
        assert!(limiter.try_acquire("a", now).is_some());
    }

    #[test]
    fn a_burst_is_cut_off_for_a_second_and_a_quiet_pod_is_forgotten() {
        let (mut limiter, now) = (RateLimiter::default(), Instant::now());
        assert_eq!((0..100).filter(|_| limiter.try_acquire("a", now).is_some()).count(), MAX_PER_SECOND as usize);
        assert!(limiter.try_acquire("a", now + Duration::from_secs(1)).is_some());
        limiter.try_acquire("b", now + Duration::from_secs(3));
        assert_eq!(limiter.0.len(), 1);
    }
}
