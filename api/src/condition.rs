//! Builds and reads status conditions. A condition keeps its transition time until its status flips.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

pub const READY: &str = "Ready";

/// A condition's status, reason and message, without its type and time.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    /// A true condition. `reason` is a variant from [`crate::reason`].
    pub fn yes(reason: impl Into<&'static str>, message: impl Into<String>) -> Self {
        Self { holds: true, reason: reason.into(), message: message.into() }
    }

    /// A false condition.
    pub fn no(reason: impl Into<&'static str>, message: impl Into<String>) -> Self {
        Self { holds: false, reason: reason.into(), message: message.into() }
    }

    /// The condition `kind`, with the transition time that it has in `previous` unless its value has flipped.
    pub fn into_condition(self, kind: &str, previous: &[Condition], now: Timestamp) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let since = find(previous, kind).filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message,
            last_transition_time: since.unwrap_or(Time(now)),
            observed_generation: None,
        }
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// Whether the condition `kind` is there and true.
pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_when_the_value_flips() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = [Verdict::no("A", "one").into_condition(READY, &[], at(1))];
        assert_eq!(Verdict::no("B", "two").into_condition(READY, &first, at(2)).last_transition_time, Time(at(1)));
        assert_eq!(Verdict::yes("C", "three").into_condition(READY, &first, at(3)).last_transition_time, Time(at(3)));
    }
}
