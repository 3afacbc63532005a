//! Takes Xid errors, MPS faults and the results of health checks. Decides the GPU's health, when the next check is
//! due, and when MPS should be restarted. Nothing here does I/O.

use std::time::{Duration, Instant};

use gpushare_api::gpu::Health;

/// Xid errors that an application causes. They may fault MPS, but do not mean that the hardware is bad.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
const MIN_XID_BACKOFF: Duration = Duration::from_secs(10);
const MAX_XID_BACKOFF: Duration = Duration::from_secs(600);
/// After this long without a hardware error, the back-off starts from its minimum again.
const XID_BACKOFF_RESET: Duration = Duration::from_secs(3600);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(15);
const RESTART_AFTER: Duration = Duration::from_secs(60);
/// A hung daemon's clients go on working, and a restart breaks them. But no new process can start until then.
const RESTART_WITH_CLIENTS_AFTER: Duration = Duration::from_secs(120);
/// The GPU has `Failed` once its check has failed for this long, and a restart of MPS has not helped.
const FAILED_AFTER: Duration = Duration::from_secs(90);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct HealthTracker {
    pub health: Health,
    pub message: Option<String>,
    pub has_passed_check: bool,
    next_check: Instant,
    retry_delay: Duration,
    /// It counts as healthy without a check, because a container has the whole GPU.
    assumed_healthy: bool,
    faulted_since: Option<Instant>,
    /// Since when the check has failed, and whether MPS was restarted in that time.
    failing_checks: Option<(Instant, bool)>,
    /// When the last hardware error came, and how long it keeps the GPU out of service.
    xid_backoff: Option<(Instant, Duration)>,
}

impl HealthTracker {
    pub fn new(now: Instant) -> Self {
        Self {
            health: Health::Starting,
            message: None,
            has_passed_check: false,
            next_check: now,
            retry_delay: MIN_RETRY_DELAY,
            assumed_healthy: false,
            faulted_since: None,
            failing_checks: None,
            xid_backoff: None,
        }
    }

    /// NVML cannot read the GPU, or it is unsupported. It is checked as soon as that changes.
    pub fn on_unusable(&mut self, why: String, now: Instant) {
        (self.health, self.message, self.next_check, self.xid_backoff) = (Health::Failed, Some(why), now, None);
    }

    /// A hardware error takes the GPU out of service, for twice as long each time that it recovers and fails again.
    pub fn on_xid(&mut self, xid: u64, now: Instant) {
        if APPLICATION_XIDS.contains(&xid) {
            return;
        }
        let length = match self.xid_backoff {
            Some((_, length)) if self.health == Health::Failed => length,
            Some((since, length)) if now - since < XID_BACKOFF_RESET => (length * 2).min(MAX_XID_BACKOFF),
            _ => MIN_XID_BACKOFF,
        };
        (self.xid_backoff, self.next_check) = (Some((now, length)), now + length);
        (self.health, self.message) =
            (Health::Failed, Some(format!("the driver reported the hardware error Xid {xid}")));
    }

    /// MPS is not working. A GPU that has `Failed` stays so.
    pub fn on_mps_fault(&mut self, why: String, now: Instant) {
        if self.health != Health::Failed {
            (self.health, self.message, self.next_check) = (Health::Faulted, Some(why), now);
        }
        self.faulted_since.get_or_insert(now);
    }

    /// True once for each minute in which MPS has not recovered by itself: its daemon or server may be hung.
    pub fn take_restart(&mut self, now: Instant) -> bool {
        self.take_restart_after(RESTART_AFTER, now)
    }

    /// As [`Self::take_restart`], for a daemon that has clients and does not answer.
    pub fn take_restart_despite_clients(&mut self, now: Instant) -> bool {
        self.take_restart_after(RESTART_WITH_CLIENTS_AFTER, now)
    }

    fn take_restart_after(&mut self, delay: Duration, now: Instant) -> bool {
        let is_down = matches!(self.health, Health::Faulted | Health::Failed);
        let is_due = is_down && self.faulted_since.take_if(|since| now - *since >= delay).is_some();
        self.failing_checks.iter_mut().for_each(|(_, was_restarted)| *was_restarted |= is_due);
        is_due
    }

    /// No check may run on a GPU that is held whole, so it is assumed healthy when a check would be due.
    pub fn on_held_whole(&mut self, now: Instant) {
        if self.is_check_due(false, now) {
            self.on_check(Ok(()), now);
            self.assumed_healthy = true;
        }
    }

    /// A GPU that was only assumed healthy must pass a check before it is shared.
    pub fn on_not_held_whole(&mut self, now: Instant) {
        if std::mem::take(&mut self.assumed_healthy) && self.health == Health::Healthy {
            (self.health, self.next_check) = (Health::Starting, now);
        }
    }

    /// A healthy GPU is checked periodically only while it is idle: on a busy one, its clients reveal any fault.
    pub fn is_check_due(&self, idle: bool, now: Instant) -> bool {
        now >= self.next_check && (idle || self.health != Health::Healthy)
    }

    /// A check counts only if it was due: one that began before a hardware error proves nothing.
    pub fn on_check(&mut self, outcome: Result<(), String>, now: Instant) {
        match outcome {
            _ if now < self.next_check => {}
            Ok(()) => {
                (self.health, self.message, self.has_passed_check) = (Health::Healthy, None, true);
                (self.next_check, self.retry_delay, self.faulted_since) =
                    (now + IDLE_CHECK_INTERVAL, MIN_RETRY_DELAY, None);
                self.failing_checks = None;
            }
            Err(why) => {
                self.on_mps_fault(format!("the health check failed: {why}"), now);
                let (since, was_restarted) = *self.failing_checks.get_or_insert((now, false));
                if was_restarted && now - since >= FAILED_AFTER {
                    self.health = Health::Failed;
                }
                (self.next_check, self.retry_delay) =
                    (now + self.retry_delay, (self.retry_delay * 2).min(MAX_RETRY_DELAY));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy() -> (HealthTracker, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let mut tracker = HealthTracker::new(start);
        assert_eq!((tracker.health, tracker.is_check_due(false, start)), (Health::Starting, true));
        tracker.on_check(Ok(()), start);
        (tracker, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn only_a_passed_check_clears_a_fault() {
        let (mut tracker, at) = healthy();
        tracker.on_mps_fault("gone".into(), at(1));
        assert!(tracker.is_check_due(false, at(1)));
        tracker.on_check(Err("807".into()), at(1));
        assert_eq!((tracker.health, tracker.is_check_due(false, at(1))), (Health::Faulted, false));
        assert!(tracker.is_check_due(false, at(2)));
        tracker.on_check(Ok(()), at(2));
        assert_eq!((tracker.health, tracker.message), (Health::Healthy, None));
    }

    #[test]
    fn mps_is_restarted_after_a_minute_without_recovery() {
        let (mut tracker, at) = healthy();
        let restarts = [1, 30, 61, 62, 100, 122].map(|second| {
            tracker.on_mps_fault("silent".into(), at(second));
            tracker.take_restart(at(second))
        });
        assert_eq!(restarts, [false, false, true, false, false, true]);
    }

    #[test]
    fn a_gpu_has_failed_when_a_restart_of_mps_does_not_make_its_check_pass() {
        for (restarts, health) in [(true, Health::Failed), (false, Health::Faulted)] {
            let (mut tracker, at) = healthy();
            for second in (600..=690).step_by(15) {
                assert_ne!(tracker.health, Health::Failed);
                let _ = restarts && tracker.take_restart(at(second));
                tracker.on_check(Err("a wrong answer".into()), at(second));
            }
            assert_eq!(tracker.health, health);
            tracker.on_check(Ok(()), at(705));
            assert_eq!(tracker.health, Health::Healthy);
        }
    }

    #[test]
    fn mps_is_also_restarted_if_a_hardware_error_has_left_it_hung() {
        let (mut tracker, at) = healthy();
        tracker.on_xid(48, at(0));
        tracker.on_check(Err("silent".into()), at(10));
        assert_eq!(
            (tracker.health, tracker.take_restart(at(69)), tracker.take_restart(at(70))),
            (Health::Failed, false, true)
        );
    }

    #[test]
    fn a_gpu_that_failed_while_held_whole_is_checked_before_it_is_shared() {
        let (mut tracker, at) = healthy();
        tracker.on_xid(48, at(0));
        tracker.on_held_whole(at(10));
        assert_eq!(tracker.health, Health::Healthy);
        tracker.on_not_held_whole(at(20));
        assert_eq!((tracker.health, tracker.is_check_due(false, at(20))), (Health::Starting, true));
    }

    #[test]
    fn a_busy_gpu_gets_no_routine_check() {
        let (tracker, at) = healthy();
        assert_eq!((tracker.is_check_due(false, at(9999)), tracker.is_check_due(true, at(9999))), (false, true));
    }

    #[test]
    fn an_applications_xid_is_no_hardware_failure() {
        let (mut tracker, at) = healthy();
        tracker.on_xid(31, at(1));
        assert_eq!(tracker.health, Health::Healthy);
    }

    #[test]
    fn a_gpu_that_keeps_failing_stays_out_longer() {
        let (mut tracker, at) = healthy();
        for (failed, back) in [(0, 10), (20, 40), (50, 90), (9000, 9010)] {
            tracker.on_xid(48, at(failed));
            tracker.on_xid(48, at(failed));
            tracker.on_mps_fault("as a result".into(), at(failed));
            tracker.on_check(Ok(()), at(failed));
            assert_eq!((tracker.health, tracker.is_check_due(true, at(back - 1))), (Health::Failed, false));
            assert!(tracker.is_check_due(true, at(back)));
            tracker.on_check(Ok(()), at(back));
        }
    }
}
