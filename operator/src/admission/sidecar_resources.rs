//! Chooses the sidecar's CPU and memory, so that the pod keeps its QoS class and passes its namespace's quotas and
//! LimitRanges.

use gpushare_api::quantity::{millis, spell};
use k8s_openapi::api::core::v1::{LimitRangeItem, PodSpec, ResourceRequirements};

const COMPUTE: [&str; 2] = ["cpu", "memory"];

/// A request and a limit, in thousandths. Zero is none.
#[derive(Clone, Copy)]
struct Amounts {
    request: u64,
    limit: u64,
}

impl Amounts {
    fn of(resources: Option<&ResourceRequirements>, resource: &str) -> Self {
        let limit = resources.and_then(|resources| millis(resources.limits.as_ref(), resource)).unwrap_or(0);
        let request = resources.and_then(|resources| millis(resources.requests.as_ref(), resource)).unwrap_or(limit);
        Self { request, limit }
    }

    fn is_none(self) -> bool {
        self.request == 0 && self.limit == 0
    }

    fn is_guaranteed(self) -> bool {
        self.request == self.limit && self.limit > 0
    }
}

/// The sidecar's entries, as ("requests" or "limits", resource, amount).
pub fn fit(
    spec: &PodSpec,
    limits: &[LimitRangeItem],
    wanted: &ResourceRequirements,
) -> Vec<(&'static str, &'static str, String)> {
    let bounds: Vec<_> = limits.iter().filter(|item| item.type_ == "Container").collect();
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let has_cpu_limit = containers.clone().all(|c| Amounts::of(c.resources.as_ref(), "cpu").limit > 0);
    let own: Vec<_> = containers.flat_map(|c| COMPUTE.map(|name| Amounts::of(c.resources.as_ref(), name))).collect();
    let has_budget = COMPUTE.iter().any(|name| !Amounts::of(spec.resources.as_ref(), name).is_none());
    let is_best_effort = own.iter().all(|amounts| amounts.is_none());
    // Pod-level resources cover the sidecar too, so it needs none of its own, unless a LimitRange would then give it
    // larger defaults.
    if if has_budget { bounds.is_empty() } else { is_best_effort } {
        return Vec::new();
    }
    let is_guaranteed = own.iter().all(|amounts| amounts.is_guaranteed());

    let mut entries = Vec::new();
    for resource in COMPUTE {
        let mut amounts = Amounts::of(Some(wanted), resource);
        if has_budget {
            let budget = Amounts::of(spec.resources.as_ref(), resource).limit;
            amounts = Amounts { request: 0, limit: if budget > 0 { amounts.limit.min(budget) } else { amounts.limit } };
        } else if is_guaranteed {
            amounts.request = amounts.limit;
        }
        let Amounts { request, limit } = within(&bounds, resource, amounts);
        entries.push(("requests", resource, spell(request)));
        // The runtime starts the sidecar and its hook within its CPU limit, and 100m delays the pod by most of a
        // second. So leave that limit out if one of the pod's containers has none: no quota can then be demanding one.
        if resource != "cpu" || has_cpu_limit || !bounds.is_empty() {
            entries.push(("limits", resource, spell(limit)));
        }
    }
    entries
}

fn within(bounds: &[&LimitRangeItem], resource: &str, wanted: Amounts) -> Amounts {
    let least = bounds.iter().filter_map(|item| millis(item.min.as_ref(), resource)).max().unwrap_or(0);
    let most = bounds.iter().filter_map(|item| millis(item.max.as_ref(), resource)).min().unwrap_or(u64::MAX);
    let ratio = bounds.iter().filter_map(|item| millis(item.max_limit_request_ratio.as_ref(), resource)).min();
    let limit = wanted.limit.max(least).min(most);
    // Memory comes in whole bytes, CPU in thousandths.
    let step = if resource == "memory" { 1000 } else { 1 };
    let by_ratio = ratio.map_or(0, |ratio| limit.saturating_mul(1000).div_ceil(ratio.max(1000)).next_multiple_of(step));
    Amounts { request: wanted.request.max(least).max(by_ratio).min(limit), limit }
}
