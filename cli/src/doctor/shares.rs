//! Checks a namespace's shares, and the Deployments whose pods are refused. This needs no rights outside the namespace.

use gpushare_api::{
    GpuShare,
    condition::{self, READY},
    reason::ShareReadyReason,
};
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;

use super::{
    facts::Facts,
    finding::{Check, Finding},
};

pub fn check(facts: &Facts) -> Vec<Finding> {
    // A named pod has the settings that it was admitted with, whatever its share says now.
    if facts.target.is_some() {
        return Vec::new();
    }
    let Ok(shares) = &facts.shares else { return vec![Check::Shares.skipped("you may not list GpuShares here")] };
    let mut findings: Vec<_> =
        shares.iter().filter_map(share).chain(facts.workloads.iter().filter_map(refused)).collect();
    if findings.is_empty() {
        findings.push(Check::Shares.ok(format!("{} found, and none is in trouble", shares.len())));
    }
    findings
}

fn share(share: &GpuShare) -> Option<Finding> {
    let (check, name, namespace) = (Check::Shares, share.name_any(), share.namespace().unwrap_or_default());
    let about = |message: &str| format!("{namespace}/{name}: {message}");
    let current = share.status.as_ref().filter(|status| status.observed_generation == share.metadata.generation);
    let Some((status, ready)) = current.and_then(|status| Some((status, condition::find(&status.conditions, READY)?)))
    else {
        let cure = "if the share was not changed just now, check the operator";
        return Some(check.warning("NoStatus", about("the operator has not reported on it"), cure));
    };
    let examine =
        |pod: Option<&String>| format!("kubectl gpushare doctor {} -n {namespace}", pod.map_or("POD", |pod| pod));
    let (reason, message) = (ready.reason.as_str(), about(&ready.message));
    Some(match reason.parse() {
        _ if ready.status == "True" && status.outdated_pods == 0 => return None,
        _ if ready.status == "True" => check.warning(
            "OutdatedPods",
            about(&format!("{} pods have older settings", status.outdated_pods)),
            "replace them, as with `kubectl rollout restart`",
        ),
        Ok(ShareReadyReason::PodsWaiting) => {
            check.warning(reason, message, examine(status.waiting.first().map(|pod| &pod.name)))
        }
        Ok(ShareReadyReason::OutsideMps | ShareReadyReason::GpuUnhealthy | ShareReadyReason::UnsafeComputeLimit) => {
            check.failed(reason, message, examine(status.pods.first().map(|pod| &pod.name)))
        }
        Ok(ShareReadyReason::NoGpus) => {
            check.failed(reason, message, "have the cluster's administrator run `kubectl gpushare doctor`")
        }
        _ => check.failed(reason, message, format!("kubectl edit gpushare {name} -n {namespace}")),
    })
}

fn refused(workload: &Deployment) -> Option<Finding> {
    let mut conditions = workload.status.as_ref()?.conditions.iter().flatten();
    let refusal = conditions.find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True")?;
    let (name, namespace) = (workload.name_any(), workload.namespace()?);
    Some(Check::Shares.failed(
        "PodsRefused",
        format!("the pods of the Deployment {namespace}/{name} are refused: {}", refusal.message.as_ref()?),
        format!("do as that says; `kubectl rollout restart deployment {name} -n {namespace}` then tries again at once"),
    ))
}
