//! Mistakes in a ResourceQuota, all of which leave it limiting nothing.

use k8s_openapi::api::core::v1::ResourceQuota;

use super::{Mistake, spelling};
use crate::{
    names::{MEMORY_RESOURCE, SIDECAR_RESOURCE, WHOLE_RESOURCE},
    quantity,
    reason::MistakeReason,
};

/// An amount above this that has a unit was meant as bytes. The API server itself respells 1000 as 1k.
const LARGEST_COUNT: u64 = 100_000_000;

pub fn in_quota(quota: &ResourceQuota, whole_gpu_resource: &str) -> Vec<Mistake> {
    let Some(hard) = quota.spec.as_ref().and_then(|spec| spec.hard.as_ref()) else { return Vec::new() };
    let mut mistakes = Vec::new();
    for (key, written) in hard {
        let name = ["requests.", "limits."].iter().find_map(|prefix| key.strip_prefix(prefix)).unwrap_or(key);
        let resource = match name {
            WHOLE_RESOURCE => whole_gpu_resource,
            _ if [MEMORY_RESOURCE, SIDECAR_RESOURCE, whole_gpu_resource].contains(&name) => name,
            _ if spelling::is_like_our_resource(name) => spelling::meant_resource(name, whole_gpu_resource),
            _ => continue,
        };
        let right_key = format!("requests.{resource}");
        let amount = quantity::millis(Some(hard), key).unwrap_or(0) / 1000;
        let is_bytes =
            resource == MEMORY_RESOURCE && amount > LARGEST_COUNT && written.0.ends_with(char::is_alphabetic);
        let right_amount = if is_bytes { amount.div_ceil(1 << 30) } else { amount };
        let cure = format!("write {right_key}: \"{right_amount}\"");
        if !hard.contains_key(&right_key) {
            let problem = format!("the quota's {key:?} limits nothing, since Kubernetes counts only {right_key}");
            mistakes.push(Mistake::new(MistakeReason::QuotaKeyIgnored, problem, cure));
        } else if is_bytes && *key == right_key {
            let problem = format!("{key} counts GiB, so {:?} allows {amount} GiB", written.0);
            mistakes.push(Mistake::new(MistakeReason::QuotaNotGib, problem, cure));
        }
    }
    mistakes
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn whole_gpus_are_limited_only_under_the_name_that_the_chart_gives_them() {
        let cures = |hard| {
            let found = in_quota(&from_value(json!({"spec": {"hard": hard}})).unwrap(), "nvidia.com/gpu");
            Vec::from_iter(found.into_iter().map(|mistake| mistake.cure))
        };
        assert_eq!(cures(json!({"requests.gpushare.dev/gpu": "0"})), [r#"write requests.nvidia.com/gpu: "0""#]);
        assert_eq!(cures(json!({"requests.gpushare.dev/gpu": "0", "requests.nvidia.com/gpu": "1"})), [""; 0]);
    }

    #[test]
    fn a_quota_that_limits_nothing_is_told_what_to_write() {
        let four = Some(r#"write requests.gpushare.dev/memory-gib: "4""#);
        for (hard, cure) in [
            (json!({"requests.gpushare.dev/memory-gib": "4Gi"}), four),
            (json!({"requests.gpushare.dev/memory-gib": "4G"}), four),
            (json!({"gpushare.dev/memory-gib": "4"}), four),
            (json!({"limits.gpushare.dev/memory-gib": "4Gi"}), four),
            (json!({"requests.gpushare.dev/memory": "4Gi"}), four),
            (json!({"gpushare.dev/gpu": "0"}), Some(r#"write requests.gpushare.dev/gpu: "0""#)),
            (json!({"requests.gpushare.dev/memory-gib": "2k", "limits.gpushare.dev/memory-gib": "2k"}), None),
            (json!({"requests.memory": "4Gi", "count/gpushares.gpushare.dev": "3", "nvidia.com/gpu": "1"}), None),
        ] {
            let found = in_quota(&from_value(json!({"spec": {"hard": hard}})).unwrap(), WHOLE_RESOURCE);
            assert_eq!(found.iter().map(|mistake| &mistake.cure).collect::<Vec<_>>(), cure.as_slice(), "{hard}");
        }
    }
}
