//! Decides a GPU's health from what is seen of it, and when to check it.

use std::time::{Duration, Instant};

use gpushare_api::node::Health;

/// Xid errors that a program causes. They may fault MPS, and say nothing against the hardware.
const PROGRAM_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
const FIRST_QUARANTINE: Duration = Duration::from_secs(10);
const LONGEST_QUARANTINE: Duration = Duration::from_secs(600);
/// After this long without a hardware error, a GPU's past is forgotten.
const CLEAN_SLATE: Duration = Duration::from_secs(3600);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
const HUNG: Duration = Duration::from_secs(60);
const ROUTINE_CHECK: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Vitals {
    pub health: Health,
    pub message: Option<String>,
    pub proven: bool,
    check_at: Instant,
    retry: Duration,
    /// It was called healthy with no check, since it was held whole.
    on_trust: bool,
    faulted_since: Option<Instant>,

    /// When the last hardware error came, and how long it keeps the GPU out of service.
    quarantine: Option<(Instant, Duration)>,
}

impl Vitals {
    pub fn new(now: Instant) -> Self {
        Self {
            health: Health::Starting,
            message: None,
            proven: false,
            check_at: now,
            retry: FIRST_RETRY,
            on_trust: false,
            faulted_since: None,
            quarantine: None,
        }
    }

    /// NVML cannot read the GPU, or it is unfit. It is checked as soon as that is over.
    pub fn unusable(&mut self, why: String, now: Instant) {
        (self.health, self.message, self.check_at, self.quarantine) = (Health::Failed, Some(why), now, None);
    }

    /// A hardware error takes the GPU out of service, for twice as long each time it comes back only to fail again.
    pub fn xid(&mut self, xid: u64, now: Instant) {
        if PROGRAM_XIDS.contains(&xid) {
            return;
        }
        let length = match self.quarantine {
            Some((_, length)) if self.health == Health::Failed => length,
            Some((since, length)) if now - since < CLEAN_SLATE => (length * 2).min(LONGEST_QUARANTINE),
            _ => FIRST_QUARANTINE,
        };
        (self.quarantine, self.check_at) = (Some((now, length)), now + length);
        (self.health, self.message) =
            (Health::Failed, Some(format!("the driver reported the hardware error Xid {xid}")));
    }

    /// MPS is not working. That does not lift a hardware failure.
    pub fn faulted(&mut self, why: String, now: Instant) {
        if self.health != Health::Failed {
            (self.health, self.message, self.check_at) = (Health::Faulted, Some(why), now);
        }
        self.faulted_since.get_or_insert(now);
    }

    /// True once for each minute in which MPS has not recovered by itself: its daemon or server may be hung.
    pub fn wants_restart(&mut self, now: Instant) -> bool {
        let is_down = matches!(self.health, Health::Faulted | Health::Failed);
        is_down && self.faulted_since.take_if(|since| now - *since >= HUNG).is_some()
    }

    /// No check may run on a GPU that is held whole, so it is taken on trust when one would be due.
    pub fn held_whole(&mut self, now: Instant) {
        if self.wants_check(false, now) {
            self.checked(Ok(()), now);
            self.on_trust = true;
        }
    }

    /// Trust ends with the holding.
    pub fn shareable(&mut self, now: Instant) {
        if std::mem::take(&mut self.on_trust) && self.health == Health::Healthy {
            (self.health, self.check_at) = (Health::Starting, now);
        }
    }

    /// A GPU in use shows its faults by itself: only an idle one gets routine checks.
    pub fn wants_check(&self, idle: bool, now: Instant) -> bool {
        now >= self.check_at && (idle || self.health != Health::Healthy)
    }

    /// A check counts only if it was due: one that began before a hardware error proves nothing.
    pub fn checked(&mut self, outcome: Result<(), String>, now: Instant) {
        match outcome {
            _ if now < self.check_at => {}
            Ok(()) => {
                (self.health, self.message, self.proven) = (Health::Healthy, None, true);
                (self.check_at, self.retry, self.faulted_since) = (now + ROUTINE_CHECK, FIRST_RETRY, None);
            }
            Err(why) => {
                self.faulted(format!("the health check failed: {why}"), now);
                (self.check_at, self.retry) = (now + self.retry, (self.retry * 2).min(LONGEST_RETRY));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy() -> (Vitals, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let mut vitals = Vitals::new(start);
        assert_eq!((vitals.health, vitals.wants_check(false, start)), (Health::Starting, true));
        vitals.checked(Ok(()), start);
        (vitals, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn only_a_passed_check_ends_a_fault() {
        let (mut vitals, at) = healthy();
        vitals.faulted("gone".into(), at(1));
        assert!(vitals.wants_check(false, at(1)));
        vitals.checked(Err("807".into()), at(1));
        assert_eq!((vitals.health, vitals.wants_check(false, at(1))), (Health::Faulted, false));
        assert!(vitals.wants_check(false, at(2)));
        vitals.checked(Ok(()), at(2));
        assert_eq!((vitals.health, vitals.message), (Health::Healthy, None));
    }

    #[test]
    fn mps_is_restarted_after_a_minute_without_recovery() {
        let (mut vitals, at) = healthy();
        let restarts = [1, 30, 61, 62, 100, 122].map(|second| {
            vitals.faulted("silent".into(), at(second));
            vitals.wants_restart(at(second))
        });
        assert_eq!(restarts, [false, false, true, false, false, true]);
    }

    #[test]
    fn mps_is_also_restarted_if_a_hardware_error_has_left_it_hung() {
        let (mut vitals, at) = healthy();
        vitals.xid(48, at(0));
        vitals.checked(Err("silent".into()), at(10));
        assert_eq!(
            (vitals.health, vitals.wants_restart(at(69)), vitals.wants_restart(at(70))),
            (Health::Failed, false, true)
        );
    }

    #[test]
    fn a_gpu_that_failed_while_held_whole_is_checked_before_it_is_shared() {
        let (mut vitals, at) = healthy();
        vitals.xid(48, at(0));
        vitals.held_whole(at(10));
        assert_eq!(vitals.health, Health::Healthy);
        vitals.shareable(at(20));
        assert_eq!((vitals.health, vitals.wants_check(false, at(20))), (Health::Starting, true));
    }

    #[test]
    fn a_busy_gpu_gets_no_routine_check() {
        let (vitals, at) = healthy();
        assert_eq!((vitals.wants_check(false, at(9999)), vitals.wants_check(true, at(9999))), (false, true));
    }

    #[test]
    fn a_programs_xid_is_not_the_hardwares() {
        let (mut vitals, at) = healthy();
        vitals.xid(31, at(1));
        assert_eq!(vitals.health, Health::Healthy);
    }

    #[test]
    fn a_gpu_that_keeps_failing_stays_out_longer() {
        let (mut vitals, at) = healthy();
        for (failed, back) in [(0, 10), (20, 40), (50, 90), (9000, 9010)] {
            vitals.xid(48, at(failed));
            vitals.xid(48, at(failed));
            vitals.faulted("as a result".into(), at(failed));
            vitals.checked(Ok(()), at(failed));
            assert_eq!((vitals.health, vitals.wants_check(true, at(back - 1))), (Health::Failed, false));
            assert!(vitals.wants_check(true, at(back)));
            vitals.checked(Ok(()), at(back));
        }
    }
}
