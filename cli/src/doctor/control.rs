//! Checks the cluster-wide parts: the chart, the operator, its webhook and the scheduler.

use gpushare_api::pod::WaitingState;
use gpushare_api::record::Record;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::ResourceExt;

use super::{
    facts::{Facts, is_component},
    finding::{Check, Finding},
};
use crate::{cluster::ListError, pods};

const RESTORE: &str = "run `helm upgrade` on the release, which puts it back";

pub fn installation(facts: &Facts) -> Option<Finding> {
    let has_crds =
        !matches!(facts.shares, Err(ListError::NoSuchKind)) && !matches!(facts.gpu_nodes, Err(ListError::NoSuchKind));
    match (has_crds, facts.deployments.as_ref().map(Vec::is_empty)) {
        (false, Ok(false)) => Some(Check::Chart.failed(
            "NoCrds",
            "the chart is installed, but the kinds GpuShare and GpuNode are not",
            "set the chart's crds.install to true, or apply the release's gpushare-crds.yaml",
        )),
        (false, _) | (_, Ok(true)) => Some(Check::Chart.failed(
            "NotInstalled",
            "gpushare is not installed in this cluster",
            "check --context, or run `helm install gpushare CHART -n gpushare-system --create-namespace`",
        )),
        _ => None,
    }
}

pub fn check(facts: &Facts) -> Vec<Finding> {
    let Ok(deployments) = &facts.deployments else {
        let skipped = |check: Check| check.skipped("you may not list the Deployments of all namespaces");
        return vec![skipped(Check::Operator), webhook(facts), skipped(Check::Scheduler)];
    };
    let part = |check, component| {
        let deployment = deployments.iter().find(|deployment| is_component(*deployment, component))?;
        Some(replicas(check, component, deployment, facts))
    };
    let operator = part(Check::Operator, "operator")
        .unwrap_or_else(|| Check::Operator.failed("Missing", "the Deployment gpushare-operator is gone", RESTORE));
    let scheduler = part(Check::Scheduler, "scheduler").unwrap_or_else(|| match &facts.probe {
        Ok(pod) if pods::scheduler(pod) == pods::SCHEDULER => {
            Check::Scheduler.failed("Missing", "pods wait for the Deployment gpushare-scheduler, which is gone", RESTORE)
        }
        _ => Check::Scheduler.warning(
            "TurnedOff",
            "there is none: pods can fail on nodes with several GPUs, and placement, isolation and gpuModels do nothing",
            "set the chart's scheduler.enabled to true, unless every node has one GPU",
        ),
    });
    vec![operator, webhook(facts), scheduler]
}

fn replicas(check: Check, component: &str, deployment: &Deployment, facts: &Facts) -> Finding {
    let (name, namespace) = (deployment.name_any(), deployment.namespace().unwrap_or_default());
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
    let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
    if wanted == 0 {
        let cure = format!("kubectl scale deployment {name} -n {namespace} --replicas=1");
        return check.failed("ScaledToZero", format!("{name} is scaled to zero"), cure);
    }
    let count = format!("{ready} of {wanted} replicas of {name} are ready");
    if ready >= wanted {
        return check.ok(count);
    }
    let stuck = facts.chart_pods.iter().flatten().filter(|pod| is_component(*pod, component)).find_map(problem);
    let refused = facts.failed_create_of(component).map(|why| ("PodsRefused".into(), why.into(), REFUSED.into()));
    let (reason, cause, cure) = stuck.or(refused).unwrap_or_else(|| {
        let logs = format!("read `kubectl logs deployment/{name} -n {namespace} --all-containers`");
        ("NotReady".into(), "the others fail their readiness probe".into(), logs)
    });
    let finding = if ready == 0 { Check::failed } else { Check::warning };
    finding(check, &reason, format!("{count}: {cause}"), cure)
}

/// The cure for a part of the chart whose pods the API server refuses.
pub const REFUSED: &str = "let the chart's namespace run them: it needs the label \
    pod-security.kubernetes.io/enforce=privileged, and on GKE a ResourceQuota for system-node-critical pods";

/// The reason, cause and cure of one of the chart's pods that is not running.
pub fn problem(pod: &Pod) -> Option<(String, String, String)> {
    let WaitingState { reason, message } = pods::waiting_state(pod)?;
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    let cure = if reason.contains("Image") {
        "put the image where the nodes can pull it, and set the chart's image, scheduler.image or imagePullSecrets"
            .into()
    } else {
        format!("read `kubectl describe pod {name} -n {namespace}` and the pod's logs")
    };
    Some((reason, format!("pod {name}: {message}"), cure))
}

fn webhook(facts: &Facts) -> Finding {
    let (check, namespace) = (Check::Webhook, &facts.namespace);
    let message = match &facts.probe {
        Ok(pod) if Record::of(pod).is_some() => return check.ok(format!("it admits a share pod to {namespace}")),
        Ok(_) => {
            let cure =
                format!("if the MutatingWebhookConfiguration gpushare-operator was deleted or edited, {RESTORE}");
            return check.failed("Bypassed", format!("a share pod in {namespace} never gets to it"), cure);
        }
        Err(status) => &status.message,
    };
    let is_ours = message.contains("failed calling webhook") && message.contains(".gpushare.dev\"");
    if is_ours && message.contains("x509") {
        let cure = "let the operator write the webhook's caBundle: stop any tool that overwrites it";
        check.failed("Untrusted", format!("the API server does not trust it: {message}"), cure)
    } else if is_ours {
        let cure = "get a replica of the operator ready, and let the API server reach its pods on the chart's \
                    webhook.port through any firewall or NetworkPolicy";
        check.failed("Unreachable", format!("share pods are refused: {message}"), cure)
    } else if message.contains("RuntimeClass") {
        check.failed(
            "NoRuntimeClass",
            message,
            "create that RuntimeClass, or correct the chart's workloads.runtimeClassName",
        )
    } else if message.contains("cannot create resource") {
        check.skipped(format!("you may not create pods in {namespace}, even as a dry run"))
    } else if message.contains("exceeded quota") {
        let cure = format!("delete some pods, or raise the quota: `kubectl describe resourcequota -n {namespace}`");
        check.warning("QuotaUsedUp", format!("a pod with a 1 GiB share is refused: {message}"), cure)
    } else {
        check.skipped(format!("something else refused the trial pod: {message}"))
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn a_refused_trial_pod_is_put_down_to_the_right_cause() {
        for (message, reason) in [
            (r#"failed calling webhook "pods.gpushare.dev": no endpoints available"#, Some("Unreachable")),
            (r#"failed calling webhook "pods.gpushare.dev": x509: unknown authority"#, Some("Untrusted")),
            (r#"failed calling webhook "mesh.example.com": x509: unknown authority"#, None),
            (r#"pod rejected: RuntimeClass "nvidia" not found"#, Some("NoRuntimeClass")),
            (r#"pods "gpushare-doctor-x" is forbidden: exceeded quota: gpus"#, Some("QuotaUsedUp")),
            (r#"User "u" cannot create resource "pods""#, None),
        ] {
            let facts = Facts { probe: Err(Status::failure(message, "")), ..Facts::none() };
            assert_eq!(webhook(&facts).reason.as_deref(), reason, "{message}");
        }
    }
}
