//! Checks a namespace's shares, its quotas and its workloads, or the one workload that the command line names. This
//! needs no rights outside the namespace.

use gpushare_api::{
    GpuShare,
    condition::{self, READY},
    key::Key,
    mistake::{self, Mistake},
    names::SHARE_LABEL,
    reason::ShareReadyReason,
};
use kube::ResourceExt;

use super::{
    facts::Facts,
    family::Family,
    finding::{Check, Finding, Outcome},
    workloads,
};

const MAX_FINDINGS: usize = 100;

pub fn check(facts: &Facts) -> Vec<Finding> {
    match (&facts.target, &facts.inventory.families[..]) {
        // A named pod has the settings that it was admitted with, whatever its share says now.
        (Some(target), [family]) if target.is_pod() => workloads::check(Check::Pod, family, facts),
        (Some(_), [family]) => named_workload(family, facts),
        _ => everything(facts),
    }
}

fn everything(facts: &Facts) -> Vec<Finding> {
    let check = Check::Shares;
    let Ok(shares) = &facts.shares else { return vec![check.skipped("you may not list GpuShares here")] };
    let mut findings: Vec<_> = shares.iter().flat_map(|own| share(own, facts)).collect();
    for quota in &facts.inventory.quotas {
        let mistakes = mistake::in_quota(quota, &facts.resources.whole_gpu);
        findings.extend(titled(format!("ResourceQuota {}", Key::of(&quota.metadata)), mistakes));
    }
    findings.extend(facts.inventory.families.iter().flat_map(|family| workloads::check(check, family, facts)));
    findings.sort_by_key(|finding| finding.status != Outcome::Failed);
    if findings.len() > MAX_FINDINGS {
        let more = findings.drain(MAX_FINDINGS..).count();
        findings.push(check.skipped(format!("{more} more findings are left out: check one namespace or one workload")));
    }
    match &facts.inventory.forbidden[..] {
        [] if findings.is_empty() => findings.push(check.ok(format!("{} found, and none is in trouble", shares.len()))),
        [] => {}
        kinds => {
            findings
                .extend(findings.is_empty().then(|| check.ok(format!("{} found, and each is ready", shares.len()))));
            findings.push(check.skipped(format!("you may not list {} here", kinds.join(", "))));
        }
    }
    findings
}

fn named_workload(family: &Family, facts: &Facts) -> Vec<Finding> {
    let (check, title) = (Check::Workload, family.title());
    let mut findings: Vec<_> = workloads::share(family, facts).into_iter().flat_map(|own| share(own, facts)).collect();
    let own = workloads::check(check, family, facts);
    if !own.is_empty() {
        findings.extend(own);
    } else if family.pods.is_empty() && !mistake::concerns_gpus(&family.root) {
        let cure = format!("write the label {SHARE_LABEL}: NAME under {}", family.root.labels_path());
        findings.push(check.failed("NoShare", format!("{title}: it asks for no GPU"), cure));
    } else {
        let pods = family.live_pods().count();
        findings.push(check.ok(format!("{title}: its manifest has no known mistake, and it has {pods} pod(s)")));
    }
    findings
}

fn titled(title: String, mistakes: Vec<Mistake>) -> impl Iterator<Item = Finding> {
    let with_title = move |mistake: Mistake| Mistake { problem: format!("{title}: {}", mistake.problem), ..mistake };
    mistakes.into_iter().map(with_title).map(|mistake| workloads::of_mistake(Check::Shares, mistake))
}

fn share(share: &GpuShare, facts: &Facts) -> impl Iterator<Item = Finding> + use<> {
    let status = status(share).filter(|finding| !repeats_a_refusal(finding, share, facts));
    titled(Key::of(&share.metadata).to_string(), mistake::in_share(&share.spec)).chain(status)
}

/// Whether the share is not ready because of a refusal that is reported with its workload.
fn repeats_a_refusal(finding: &Finding, share: &GpuShare, facts: &Facts) -> bool {
    let first = share.status.as_ref().and_then(|status| status.blocked_workloads.first());
    first.filter(|first| finding.reason.as_ref() == Some(&first.reason)).is_some_and(|first| {
        let is_beside_it = |family: &&Family| family.root.metadata.namespace == share.metadata.namespace;
        facts.inventory.families.iter().filter(is_beside_it).any(|family| workloads::is_refusal_of(family, first))
    })
}

fn status(share: &GpuShare) -> Option<Finding> {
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
        Ok(ShareReadyReason::NoSuchModel | ShareReadyReason::TooLarge) => {
            check.failed(reason, message, format!("kubectl edit gpushare {name} -n {namespace}"))
        }
        _ => check.failed(
            reason,
            message,
            format!("do as that says; `kubectl describe gpushare {name} -n {namespace}` has more"),
        ),
    })
}

#[cfg(test)]
mod tests {
    use gpushare_api::{
        condition::Verdict,
        share_status::{BlockedWorkload, GpuShareStatus},
        workload::Workload,
    };
    use serde_json::{from_value, json};

    use super::{
        super::{family::Refusal, inventory::Inventory},
        *,
    };

    /// The Deployment `web` is refused by a quota, and its share's status lists `listed`.
    fn found(ready: Verdict, listed: &str, reason: &str) -> Vec<String> {
        let blocked = BlockedWorkload {
            kind: "Deployment".into(),
            name: listed.into(),
            reason: reason.into(),
            message: String::new(),
        };
        let conditions = vec![ready.into_condition(READY, &[], Default::default())];
        let status = Some(GpuShareStatus { conditions, blocked_workloads: vec![blocked], ..Default::default() });
        let share = GpuShare { status, ..GpuShare::new("s", gpushare_api::GpuShareSpec::of("2Gi".parse().unwrap())) };
        let pod = from_value(json!({"metadata": {"labels": {SHARE_LABEL: "s"}}})).unwrap();
        let metadata = from_value(json!({"name": "web"})).unwrap();
        let root = Workload { kind: "Deployment".into(), metadata, pod, ..Workload::default() };
        let refusal = Some(Refusal { message: "exceeded quota".into(), job: None, is_foreseen: false });
        let inventory =
            Inventory { families: vec![Family { root, refusal, ..Family::default() }], ..Inventory::default() };
        let findings = check(&Facts { shares: Ok(vec![share]), inventory, ..Facts::none() });
        findings.into_iter().filter_map(|finding| finding.reason).collect()
    }

    #[test]
    fn a_refusal_is_reported_once_and_no_longer_fails_once_it_is_cured() {
        let refused = || Verdict::no(ShareReadyReason::QuotaExceeded, "");
        assert_eq!(found(refused(), "web", "QuotaExceeded"), ["PodsRefused"]);
        assert_eq!(found(refused(), "other", "QuotaExceeded"), ["QuotaExceeded", "PodsRefused"]);
        assert_eq!(found(Verdict::yes(ShareReadyReason::NoPods, ""), "web", "AwaitingRetry"), ["AwaitingRetry"]);
    }
}
