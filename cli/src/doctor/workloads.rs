//! Checks each family of workloads: the mistakes in its manifest, then whether its pods are created, start and stay up.

use gpushare_api::{
    GpuShare,
    condition::{self, READY},
    key::Key,
    mistake::{self, Mistake, Surroundings},
    names::SHARE_LABEL,
    pod::{self, WaitingState},
    reason::{MistakeReason, WorkloadReason},
    record::Record,
    share_status::BlockedWorkload,
    workload::Demand,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    facts::Facts,
    family::{Family, Refusal},
    finding::{Check, Finding, Outcome},
    replicas,
    trials::DENIED,
};
use crate::pods;

pub fn check(check: Check, family: &Family, facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    if family.root.demand != Demand::Finished || facts.target.is_some() {
        findings.extend(mistakes(family, facts).map(|mistake| of_mistake(check, mistake)));
        // A refusal that is only foreseen adds nothing to the mistake that causes it. A real one says the same and more.
        let share_not_found =
            |finding: &Finding| finding.reason.as_deref() == Some(MistakeReason::ShareNotFound.into());
        match &family.refusal {
            Some(refusal) if refusal.is_foreseen && findings.iter().any(share_not_found) => {}
            Some(refusal) if is_cured(refusal, family, facts) => findings.push(check.warning(
                WorkloadReason::AwaitingRetry.into(),
                "what refused its pods has changed, and its controller has not tried again yet",
                "wait, or change the workload, as `kubectl rollout restart` does",
            )),
            Some(refusal) => {
                findings.retain(|finding| !(share_not_found(finding) && refusal.message.contains("no GpuShare")));
                findings.push(refused(check, family, refusal));
            }
            None => {}
        }
    }
    findings.extend(out_of_memory(check, family, facts));
    if findings.is_empty() {
        findings.extend(family.live_pods().find_map(|pod| unexplained(check, pod, facts)));
    }
    findings.extend(replicas::check(check, family, facts));

    // What wants no pod now is in no trouble now.
    let is_idle = matches!(family.root.demand, Demand::Paused | Demand::Finished) && facts.target.is_none();
    let title = family.title();
    let titled = findings.into_iter().map(|finding| Finding {
        status: if is_idle { Outcome::Warning } else { finding.status },
        message: format!("{title}: {}", finding.message),
        ..finding
    });
    titled.collect()
}

/// A mistake fails the check if it is certain to keep a program from its GPU.
pub fn of_mistake(check: Check, Mistake { reason, problem, cure }: Mistake) -> Finding {
    use MistakeReason::*;
    match reason {
        LabelMisplaced | ShareNotFound | UnknownResource | ResourceNotOffered | GpuHidden => {
            check.failed(reason.into(), problem, cure)
        }
        MemoryTooSmall | MemoryPerProcessTooSmall | QuotaKeyIgnored | QuotaNotGib => {
            check.warning(reason.into(), problem, cure)
        }
    }
}

/// The share that the family's template names.
pub fn share<'a>(family: &Family, facts: &'a Facts) -> Option<&'a GpuShare> {
    facts.share(family.namespace(), family.root.pod.labels().get(SHARE_LABEL)?)
}

fn mistakes(family: &Family, facts: &Facts) -> impl Iterator<Item = Mistake> {
    let share = share(family, facts).map(|share| &share.spec);
    // A pod that exists no longer needs its share.
    let needs_share = share.is_none() && family.root.pod.labels().contains_key(SHARE_LABEL) && !family.root.is_pod();
    let names: Option<Vec<_>> = (needs_share && facts.shares.is_ok())
        .then(|| facts.shares_in(family.namespace()).iter().map(ResourceExt::name_any).collect());
    let surroundings = Surroundings {
        share,
        share_names: names.as_deref(),
        whole_gpu_resource: &facts.resources.whole_gpu,
        is_unoffered: &|resource| facts.resources.unoffered.contains(resource),
    };
    mistake::in_workload(&family.root, &surroundings).into_iter()
}

/// Whether an entry in a share's status is about the refusal that [`check`] reports for this family.
pub fn is_refusal_of(family: &Family, blocked: &BlockedWorkload) -> bool {
    family.refusal.as_ref().is_some_and(|refusal| match &refusal.job {
        Some(job) => blocked.kind == "Job" && blocked.name == *job,
        None => blocked.kind == family.root.kind && blocked.name == family.name(),
    })
}

/// The operator tells that for a share that exists. Otherwise the share that was missing must exist now.
fn is_cured(refusal: &Refusal, family: &Family, facts: &Facts) -> bool {
    let status = share(family, facts).and_then(|share| share.status.as_ref());
    let entry = status.and_then(|status| status.blocked_workloads.iter().find(|entry| is_refusal_of(family, entry)));
    if !refusal.is_foreseen && entry.is_some_and(|entry| entry.reason.parse() == Ok(WorkloadReason::AwaitingRetry)) {
        return true;
    }
    let named = refusal.message.split_once("no GpuShare \"").and_then(|(_, rest)| rest.split_once('"'));
    named.is_some_and(|(share, _)| facts.share(family.namespace(), share).is_some())
}

fn refused(check: Check, family: &Family, refusal: &Refusal) -> Finding {
    let (kind, name, namespace) = (family.root.kind.to_lowercase(), family.name(), family.namespace());
    let why = refusal.message.split_once(DENIED).map_or(refusal.message.as_str(), |(_, own_words)| own_words);
    let mut cure = match why.contains("exceeded quota") {
        true if family.is_rolling_out() => "the rolling update needs quota for an extra pod: set maxSurge: 0 and \
                                            maxUnavailable: 1 under spec.strategy.rollingUpdate, or raise the quota"
            .into(),
        true => format!("run fewer pods, or raise the quota: `kubectl describe resourcequota -n {namespace}`"),
        false => "do as that says".to_owned(),
    };
    match &refusal.job {
        Some(job) => cure += &format!("; a Job's template cannot change, so to correct it delete the Job {job} first"),
        None if family.root.kind == "Deployment" && !refusal.is_foreseen && !why.contains("exceeded quota") => {
            cure += &format!("; `kubectl rollout restart {kind} {name} -n {namespace}` then tries again at once");
        }
        None => {}
    }
    let verb = if refusal.is_foreseen { "would be" } else { "are" };
    check.failed("PodsRefused", format!("its pods {verb} refused: {why}"), cure)
}

/// One finding stands for all of the family's pods.
fn out_of_memory(check: Check, family: &Family, facts: &Facts) -> Option<Finding> {
    // A pod that failed is history once its workload has gone on to succeed.
    let phase = |pod: &Pod| pod.status.as_ref().and_then(|status| status.phase.clone());
    let has_succeeded = family.pods.first().and_then(phase).as_deref() == Some("Succeeded");
    let failures = family.pods.iter().filter(|_| !has_succeeded).flat_map(|pod| {
        let is_live = !pod::has_ended(pod) || facts.target.is_some() || family.root.kind == "Job";
        facts
            .out_of_memory_in(&Key::of(&pod.metadata))
            .iter()
            .map(move |failure| (failure.is_crashing && is_live, failure))
    });
    let failures: Vec<_> = failures.collect();
    let (is_crashing, failure) = failures.iter().find(|(is_crashing, _)| *is_crashing).or(failures.first())?;
    let whose = if family.root.is_pod() { String::new() } else { format!(" of the pod {}", failure.pod.name) };
    let others = if failures.len() > 1 { format!(", like {} more", failures.len() - 1) } else { String::new() };
    let message = format!(
        "the container {}{whose} ran out of CUDA memory within {}{others}: {}",
        failure.container,
        failure.limit(),
        failure.line
    );
    let finding = if *is_crashing { Check::failed } else { Check::warning };
    Some(finding(check, "CudaOutOfMemory", message, failure.cure()))
}

/// A pod's trouble that neither its share's status nor the check of a named pod reports.
fn unexplained(check: Check, pod: &Pod, facts: &Facts) -> Option<Finding> {
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    let examine = format!("kubectl gpushare doctor {name} -n {namespace}");
    if facts.target.as_ref().is_some_and(|target| target.is_pod() || pods::asks_for_gpu(pod)) {
        return None;
    }
    if pod.labels().contains_key(SHARE_LABEL) && Record::of(pod).is_none() {
        return Some(check.warning("NotAdmitted", format!("the pod {name} has a share's label, but no GPU"), examine));
    }
    let status = pods::share(pod).and_then(|share| facts.share(&namespace, &share)?.status.as_ref());
    if status.is_some_and(|status| !condition::holds(&status.conditions, READY)) {
        return None;
    }
    let WaitingState { reason, message } = pods::waiting_state(pod).filter(|state| state.reason != pods::STARTING)?;
    let cure = match mistake::gpu_resources(pod).first() {
        Some(resource) if !pods::asks_for_gpu(pod) && pods::node(pod).is_none() => format!(
            "gpushare does not hand out {resource} here: unless another device plugin does, write {} for a whole GPU, \
             or join a share with the label {SHARE_LABEL}",
            facts.resources.whole_gpu
        ),
        _ => examine,
    };
    Some(check.warning("PodsWaiting", format!("the pod {name} is {reason}: {message}"), cure))
}

#[cfg(test)]
mod tests {
    use gpushare_api::{GpuShareSpec, workload::Workload};
    use serde_json::{from_value, json};

    use super::*;

    fn found(demand: Demand, refusal: Option<(&str, bool)>) -> Vec<(String, Outcome)> {
        let pod = from_value(json!({"metadata": {"labels": {SHARE_LABEL: "smal"}}})).unwrap();
        let refusal = refusal.map(|(message, is_foreseen)| Refusal { message: message.into(), job: None, is_foreseen });
        let root = Workload { kind: "StatefulSet".into(), pod, demand, ..Workload::default() };
        let facts = Facts {
            shares: Ok(vec![GpuShare::new("small", GpuShareSpec::of("2Gi".parse().unwrap()))]),
            ..Facts::none()
        };
        let findings = check(Check::Shares, &Family { root, refusal, ..Family::default() }, &facts);
        findings.into_iter().map(|finding| (finding.reason.unwrap(), finding.status)).collect()
    }

    #[test]
    fn a_missing_share_is_named_once_and_fails_only_a_workload_that_wants_pods() {
        let (missing, refused) =
            (|status| ("ShareNotFound".to_owned(), status), ("PodsRefused".into(), Outcome::Failed));
        assert_eq!(found(Demand::Unmet, None), [missing(Outcome::Failed)]);
        assert_eq!(found(Demand::Met, Some(("no GpuShare", true))), [missing(Outcome::Failed)]);
        assert_eq!(found(Demand::Unmet, Some(("no GpuShare", false))), std::slice::from_ref(&refused));
        assert_eq!(found(Demand::Unmet, Some(("violates PodSecurity", false))), [missing(Outcome::Failed), refused]);
        let mended = found(Demand::Unmet, Some((r#"no GpuShare "small" (it has none)"#, false)));
        assert_eq!(mended[1], ("AwaitingRetry".into(), Outcome::Warning));
        assert_eq!(found(Demand::Paused, None), [missing(Outcome::Warning)]);
        assert_eq!(found(Demand::Finished, None), []);
    }
}
