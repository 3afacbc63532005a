//! Reads why the API server refused a controller's pod, from a `FailedCreate` event or condition.

use gpushare_api::{pod, quantity};
use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};

/// The reason of such an event, and of a ReplicaSet's condition `ReplicaFailure`.
pub const FAILED_CREATE: &str = "FailedCreate";

#[derive(Clone, Debug, PartialEq)]
pub struct FailedCreate {
    /// To the second.
    pub seen: Timestamp,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The quota's name, and the thousandths that the pod asked for of each resource that ran out.
    Quota { name: String, requested: Vec<(String, u64)> },
    /// The API server's words. They leave out the pod's name, which differs at each attempt.
    Other(String),
}

impl FailedCreate {
    pub fn of(event: &Event) -> Self {
        let series = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
        let precise = series.into_iter().chain(&event.event_time).map(|time| time.0);
        let times = event.last_timestamp.iter().chain(&event.metadata.creation_timestamp).map(|time| time.0);
        let second = times.chain(precise).max().unwrap_or_default().as_second();
        let seen = Timestamp::from_second(second).unwrap_or_default();
        Self { seen, cause: Cause::of(event.message.as_deref().unwrap_or_default()) }
    }
}

impl Cause {
    pub fn of(message: &str) -> Self {
        let after = |text, marker| str::split_once(text, marker).map(|(_, rest)| rest);
        let error = after(message, "Error creating: ").or_else(|| after(message, " failed error: ")).unwrap_or(message);
        let named = error.strip_prefix("pods \"").or_else(|| error.strip_prefix("Pod \""));
        let error = named.and_then(|rest| after(after(rest, "\" is ")?, ": ")).unwrap_or(error);
        Self::quota(error).unwrap_or_else(|| Self::Other(pod::printable(error)))
    }

    fn quota(error: &str) -> Option<Self> {
        let (name, amounts) = error.strip_prefix("exceeded quota: ")?.split_once(", requested: ")?;
        let amount = |pair: &str| {
            let (resource, amount) = pair.split_once('=')?;
            Some((resource.into(), quantity::parse_millis(amount)?))
        };
        let requested = amounts.split_once(", used: ")?.0.split(',').map(amount).collect::<Option<_>>()?;
        Some(Self::Quota { name: name.into(), requested })
    }

    /// The share that gpushare's webhook names as it refuses a pod.
    pub fn share(&self) -> Option<&str> {
        self.quoted_after("GpuShare \"")
    }

    /// The level of Pod Security that the pod violates.
    pub fn pod_security_level(&self) -> Option<&str> {
        self.quoted_after("violates PodSecurity \"")?.split(':').next()
    }

    fn quoted_after(&self, opening: &str) -> Option<&str> {
        let Self::Other(message) = self else { return None };
        Some(message.split_once(opening)?.1.split_once('"')?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Refusal;

    #[test]
    fn each_controllers_wording_gives_the_same_cause() {
        let error = "pods \"web-x7\" is forbidden: exceeded quota: gpus, requested: cpu=500m,requests.a/b=4, \
                     used: cpu=1,requests.a/b=8, limited: cpu=1,requests.a/b=8";
        let requested = vec![("cpu".into(), 500), ("requests.a/b".into(), 4000)];
        for opening in [
            "",
            "Error creating: ",
            "(combined from similar events): Error creating: ",
            "create Pod web-0 in StatefulSet web failed error: ",
        ] {
            let quota = Cause::Quota { name: "gpus".into(), requested: requested.clone() };
            assert_eq!(Cause::of(&format!("{opening}{error}")), quota);
        }
        assert_eq!(Cause::of("Error creating: Pod \"a-x7\" is invalid: b\u{1b}c"), Cause::Other("b c".into()));
    }

    #[test]
    fn the_webhooks_refusal_names_its_share() {
        let refusal = Refusal::ContainerNotFound { share: "s".into(), container: "c".into(), present: Vec::new() };
        let message = format!("Error creating: admission webhook \"w\" denied the request: {refusal}");
        assert_eq!(Cause::of(&message).share(), Some("s"));
    }
}
