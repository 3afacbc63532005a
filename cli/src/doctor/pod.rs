//! Checks one pod: that it was admitted to a share, has a GPU and runs, and that its GPU, memory and compute cap are in
//! order.

use gpushare_api::{
    compute_limit::Safety,
    key::Key,
    names::{MEMORY_RESOURCE, PIPE_DIRECTORY_ENV, SHARE_LABEL, SIDECAR_CONTAINER},
    node::{Attachment, Health},
    pod::{self, WaitingState},
    reason::EventReason,
    record::Record,
    share_status::RunningPod,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    facts::{Facts, TargetPod, latest},
    finding::{Check, Finding, Outcome},
    target::Target,
};
use crate::{pods, top::suggested_gib};

const POD: Check = Check::Pod;

pub fn check(facts: &Facts) -> Vec<Finding> {
    let is_named = facts.target.as_ref().is_some_and(Target::is_pod);
    let of_each = facts.target_pods.iter().flat_map(|target| {
        let prefix = if is_named { String::new() } else { format!("{}: ", target.pod.name_any()) };
        let findings = one_pod(target, facts).into_iter();
        findings.map(move |finding| Finding { message: format!("{prefix}{}", finding.message), ..finding })
    });
    of_each.collect()
}

fn one_pod(target: &TargetPod, facts: &Facts) -> Vec<Finding> {
    let pod = &target.pod;
    if let Some(finding) = admission(pod) {
        return vec![finding];
    }
    let mut findings: Vec<_> =
        blocked(facts, target).into_iter().chain(past_problems(target)).chain(waiting_state(target)).collect();
    let out_of_memory = facts.out_of_memory_in(&Key::of(&pod.metadata));
    for entry in containers(facts, pod) {
        // The figures of a container that was refused memory say nothing of what it needs.
        let was_refused = out_of_memory.iter().any(|failure| failure.container == entry.container);
        findings.extend(Some(container(&entry, pod)).filter(|found| !was_refused || found.status == Outcome::Failed));
        findings.extend(compute_limit(&entry));
    }
    findings.extend(settings(facts, pod));
    if findings.is_empty() && out_of_memory.is_empty() {
        let state = if pod::has_ended(pod) { "has finished" } else { "is running" };
        findings.push(POD.ok(format!("{} {state}", pod.name_any())));
    }
    findings
}

fn logs(pod: &Pod) -> String {
    format!("kubectl logs {} -n {}", pod.name_any(), pod.namespace().unwrap_or_default())
}

fn admission(pod: &Pod) -> Option<Finding> {
    let wants_a_share = pod.labels().contains_key(SHARE_LABEL) || pod::requests(pod, MEMORY_RESOURCE).next().is_some();
    if wants_a_share && Record::of(pod).is_none() {
        let message =
            "it asks for a share but was not given one: it was labelled after its creation, or the webhook was down";
        return Some(POD.failed("NotAdmitted", message, "create the pod again"));
    }
    let cure = format!("give it the label {SHARE_LABEL}=NAME; in a Deployment, under spec.template.metadata.labels");
    (!pods::asks_for_gpu(pod)).then(|| POD.failed("NoShare", "it asks gpushare for no GPU", cure))
}

/// From the GpuNode, or else from the event of a pod that has not started.
fn blocked(facts: &Facts, TargetPod { pod, events }: &TargetPod) -> Option<Finding> {
    let why = match &facts.gpu_nodes {
        Ok(nodes) => {
            let gpus = nodes.iter().flat_map(|node| &node.status).flat_map(|status| &status.gpus);
            let mut own =
                gpus.flat_map(|gpu| &gpu.tenants).filter(|tenant| pod.uid().as_ref() == Some(&tenant.pod_uid));
            own.find_map(|tenant| tenant.blocked.as_deref())?
        }
        Err(_) => {
            pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Pending"))?;
            latest(events, |event| event.reason.as_deref() == Some(EventReason::GpuUnavailable.into()))?
        }
    };
    Some(POD.failed("Blocked", why, "do as that says"))
}

/// The pod's earlier kills and faults, for as long as the cluster keeps their events.
fn past_problems(TargetPod { pod, events }: &TargetPod) -> impl Iterator<Item = Finding> {
    let event = |reason: EventReason| latest(events, |event| event.reason.as_deref() == Some(reason.into()));
    let over = event(EventReason::GpuMemoryExceeded).map(|message| {
        let cure = "raise the share's memory and replace the pod, run fewer processes, or set memoryPerProcess";
        POD.failed("GpuMemoryExceeded", message, cure)
    });
    let fault = event(EventReason::GpuFault).map(|message| {
        POD.warning("GpuFault", message, "set isolation: PerShare on a share that others' faults must not reach")
    });
    let own_doing = [EventReason::GpuQuarantined, EventReason::GpuContextsExceeded, EventReason::GpuLibcudaTooNew]
        .map(|reason| event(reason).map(|message| POD.failed(reason.into(), message, "do as that says")));
    let taken = event(EventReason::GpuMemoryTaken).map(|message| {
        POD.warning("GpuMemoryTaken", message, "if it goes on, set isolation: PerShare, or delete the pod to move it")
    });
    let killed = pods::statuses(pod).find(|status| {
        let ends = [&status.state, &status.last_state].into_iter().flatten().flat_map(|state| &state.terminated);
        ends.filter_map(|end| end.reason.as_deref()).any(|reason| reason == "OOMKilled")
    });
    let killed = killed.map(|status| {
        let message = format!("container {} ran out of host memory, not GPU memory", status.name);
        POD.warning("OOMKilled", message, "raise its resources.limits.memory, which also pays for /dev/shm")
    });
    own_doing.into_iter().chain([over, taken, fault, killed]).flatten()
}

fn waiting_state(TargetPod { pod, events }: &TargetPod) -> Option<Finding> {
    let WaitingState { reason, message } = pods::waiting_state(pod)?;
    let cure = match reason.as_str() {
        pods::STARTING => {
            let cure = format!("if this lasts, read `{} -c {SIDECAR_CONTAINER}`", logs(pod));
            return Some(match latest(events, |event| event.reason.as_deref() != Some("FailedScheduling")) {
                Some(warning) => POD.failed(&reason, format!("it has not started: {warning}"), cure),
                None => POD.warning(&reason, message, cure),
            });
        }
        pods::NOT_SCHEDULED => "get that scheduler running, or leave schedulerName out of the pod".into(),
        "SchedulingGated" => "ask whatever owns its schedulingGates, such as Kueue".into(),
        "Unschedulable" => "do as that says; `kubectl gpushare top` shows what each GPU has free".into(),
        "UnexpectedAdmissionError" => "create the pod again, and leave schedulerName and nodeName out of it".into(),
        "CreateContainerConfigError" => {
            format!("if the message names a GPU, read `{} -c {SIDECAR_CONTAINER}`", logs(pod))
        }
        _ if reason.contains("Image") => "correct the image's name, or the pod's imagePullSecrets".into(),
        _ => format!("read `{} --all-containers`", logs(pod)),
    };
    Some(POD.failed(&reason, message, cure))
}

/// The pod's share containers: from the GpuNode, which is fresher, or else from its share's status.
fn containers(facts: &Facts, pod: &Pod) -> Vec<RunningPod> {
    let Ok(nodes) = &facts.gpu_nodes else {
        let statuses = facts.shares.iter().flatten().flat_map(|share| &share.status);
        let own =
            statuses.flat_map(|status| &status.pods).filter(|entry| pod.metadata.name.as_ref() == Some(&entry.name));
        // A status also reports a process outside MPS and an unsafe compute limit as problems.
        let gpu_problem = |entry: &RunningPod| {
            let is_about_the_gpu = entry.mps != Attachment::Outside && entry.problem != entry.compute_limit_message;
            entry.problem.clone().filter(|_| is_about_the_gpu)
        };
        return own.map(|entry| RunningPod { problem: gpu_problem(entry), ..entry.clone() }).collect();
    };
    let gpus = nodes.iter().flat_map(|node| &node.status).flat_map(|status| &status.gpus);
    let tenants = gpus.flat_map(|gpu| gpu.tenants.iter().map(move |tenant| (gpu, tenant)));
    let own = tenants.filter(|(_, tenant)| pod.metadata.uid.as_ref() == Some(&tenant.pod_uid));
    own.filter_map(|(gpu, tenant)| {
        let problem = (gpu.health != Health::Healthy).then(|| format!("its GPU is {:?}", gpu.health));
        Some(RunningPod { problem, ..RunningPod::of(pods::node(pod).unwrap_or_default(), gpu, tenant)? })
    })
    .collect()
}

fn container(entry: &RunningPod, pod: &Pod) -> Finding {
    let RunningPod { container, gpu, model, limit_gib, used_mib, peak_mib, .. } = entry;
    let about = |message: String| format!("container {container} on {gpu} ({model}): {message}");
    let figures = format!("it uses {used_mib} MiB of {limit_gib} GiB, and its peak was {peak_mib} MiB");
    match (&entry.problem, entry.mps, suggested_gib(*peak_mib)) {
        (Some(problem), ..) => {
            let cure = format!(
                "wait for the GPU, or delete the pod to move it; `{} -c {SIDECAR_CONTAINER}` has more",
                logs(pod)
            );
            POD.failed("GpuUnhealthy", about(problem.clone()), cure)
        }
        (_, Attachment::Outside, _) => POD.failed(
            "OutsideMps",
            about("a CUDA process runs outside MPS, so it only takes turns on the GPU".into()),
            format!("leave {PIPE_DIRECTORY_ENV} as gpushare sets it in every process, and use the node's libcuda"),
        ),
        (_, _, Some(suggested)) if suggested > *limit_gib => POD.warning(
            "NearLimit",
            about(figures),
            format!("unless it fills its share on purpose, raise the share's memory to {suggested}Gi"),
        ),
        (_, Attachment::Idle, _) => POD.ok(about(format!("no process uses CUDA now; {figures}"))),
        _ => POD.ok(about(format!("it computes through MPS; {figures}"))),
    }
}

fn compute_limit(entry: &RunningPod) -> Option<Finding> {
    let percent = entry.compute_limit_percent.map_or("unknown".into(), |percent| format!("{percent} %"));
    let message = format!(
        "container {}: its compute cap is {percent}: {}",
        entry.container,
        entry.compute_limit_message.as_ref()?
    );
    Some(match entry.compute_limit_safety? {
        Safety::Safe => POD.ok(message),
        Safety::Untested => POD.warning("UntestedComputeLimit", message, "do as that says"),
        Safety::Unsafe => POD.failed("UnsafeComputeLimit", message, "do as that says, and distrust its results so far"),
    })
}

fn settings(facts: &Facts, pod: &Pod) -> Option<Finding> {
    let admitted = Record::of(pod)?.share?;
    let name = &admitted.name;
    match facts.shares.as_ref().ok()?.iter().find(|share| share.name_any() == *name) {
        Some(share) if share.spec == admitted.spec => None,
        Some(_) => Some(POD.warning("Outdated", format!("the share {name} has changed since"), "replace the pod")),
        None => Some(POD.warning(
            "ShareDeleted",
            format!("the share {name} is gone, so a replacement for this pod would be refused"),
            "create the share again",
        )),
    }
}

#[cfg(test)]
mod tests {
    use gpushare_api::names::RECORD_ANNOTATION;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn reasons(metadata: Value, status: Value, events: Value) -> Vec<String> {
        let limits = if metadata["annotations"].is_null() { json!({}) } else { json!({MEMORY_RESOURCE: "2"}) };
        let spec = json!({"nodeName": "n", "containers": [{"name": "c", "resources": {"limits": limits}}]});
        let pod = from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap();
        let facts =
            Facts { target_pods: vec![TargetPod { pod, events: from_value(events).unwrap() }], ..Facts::none() };
        check(&facts).into_iter().filter_map(|finding| finding.reason).collect()
    }

    #[test]
    fn a_pod_gets_the_finding_for_its_own_problem() {
        let (admitted, running) = (json!({"annotations": {RECORD_ANNOTATION: "{}"}}), json!({"phase": "Running"}));
        let ended = json!([{"name": "c", "lastState": {"terminated": {"reason": "OOMKilled"}}}]);
        let over = json!([{"reason": "GpuMemoryExceeded", "message": "m"}]);
        let rejected = json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"});
        for (metadata, status, events, expected) in [
            (&admitted, running.clone(), json!([]), &[][..]),
            (&json!({}), running.clone(), json!([]), &["NoShare"]),
            (&json!({"labels": {SHARE_LABEL: "s"}}), running.clone(), json!([]), &["NotAdmitted"]),
            (&admitted, running, over, &["GpuMemoryExceeded"]),
            (&admitted, json!({"phase": "Running", "containerStatuses": ended}), json!([]), &["OOMKilled"]),
            (&admitted, rejected, json!([]), &["UnexpectedAdmissionError"]),
        ] {
            assert_eq!(reasons(metadata.clone(), status, events), expected);
        }
    }
}
