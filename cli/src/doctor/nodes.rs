//! Checks each GPU node. A node's checks stop at its first failure, since the later ones would fail for the same cause.
//! Trouble with MPS is the exception: what else is known of each GPU is still shown, and may be the cause.

use std::collections::HashMap;

use gpushare_api::{
    condition::{self, READY},
    names::{DRAIN_FLAGS, ENABLED_LABEL, MODE_LABEL},
    node::{Gpu, GpuNodeSpec, GpuNodeStatus, Health, KEEPER_UP_TO_DATE, KILL_PROTECTION, MpsState, SHARING},
    reason::{KeeperReason, KillProtectionReason, NodeReadyReason, SharingReason},
};
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::ResourceExt;

use super::{
    control::{REFUSED, problem},
    facts::{Facts, is_component},
    finding::{Check, Finding, Outcome},
    neighbours::{self, Setting},
    restrictions,
    target::Target,
};
use crate::pods;

type CheckNode = fn(&InspectedNode) -> Vec<Finding>;

/// Each check, with its message for when every node passes.
const CHECKS: [(Check, &str, CheckNode); 6] = [
    (Check::Nodes, "labelled for gpushare and ready", labels),
    (Check::Plugin, "the device plugin runs", plugin),
    (Check::Driver, "the NVIDIA driver is there", driver),
    (Check::OtherPlugin, "no other plugin hands out the GPUs", other_plugin),
    (Check::Mps, "the keeper runs MPS", mps),
    (Check::Gpus, "every GPU ran a kernel through MPS, and is on offer", gpus),
];

/// What is known of one node.
struct InspectedNode<'a> {
    name: String,
    node: &'a Node,
    spec: Option<&'a GpuNodeSpec>,
    status: Option<&'a GpuNodeStatus>,
    pods: &'a [&'a Pod],
    cluster: &'a Facts,
}

pub fn check(facts: &Facts) -> Vec<Finding> {
    let (Ok(nodes), Ok(gpu_nodes)) = (&facts.nodes, &facts.gpu_nodes) else {
        return vec![Check::Nodes.skipped("you may not list Nodes and GpuNodes")];
    };
    let gpu_nodes: HashMap<_, _> = gpu_nodes.iter().map(|node| (node.name_any(), node)).collect();
    let mut pods = HashMap::<_, Vec<_>>::new();
    facts.chart_pods.iter().flatten().for_each(|pod| pods.entry(pods::node(pod)).or_default().push(pod));
    let labelled = nodes.iter().filter(|node| node.labels().get(ENABLED_LABEL).is_some_and(|value| value != "false"));
    let mut remaining: Vec<_> = labelled
        .map(|node| {
            let (name, pods) =
                (node.name_any(), pods.get(&node.metadata.name.as_deref()).map_or(&[][..], Vec::as_slice));
            let gpu_node = gpu_nodes.get(&name);
            let (spec, status) = (gpu_node.map(|own| &own.spec), gpu_node.and_then(|own| own.status.as_ref()));
            InspectedNode { spec, status, name, node, pods, cluster: facts }
        })
        .collect();
    if remaining.is_empty() {
        let which = match &nodes[..] {
            [node] => node.name_any(),
            _ => "NODE".into(),
        };
        let whose = if facts.target.iter().any(Target::is_pod)
            && facts.target_pods.iter().any(|p| pods::node(&p.pod).is_some())
        {
            "the pod's node is not"
        } else {
            "no node is"
        };
        let cure = format!("kubectl label node {which} {ENABLED_LABEL}=true --overwrite");
        return vec![Check::Nodes.failed("NotEnabled", format!("{whose} labelled {ENABLED_LABEL}=true"), cure)];
    }

    let (mut findings, mut mps_failed) = (Vec::new(), Vec::new());
    for (check, ok_message, check_node) in CHECKS {
        let (before, count) = (findings.len(), remaining.len());
        let failed = remaining.extract_if(.., |facts| {
            let found = check_node(facts);
            let has_failed = found.iter().any(|finding| finding.status == Outcome::Failed);
            findings.extend(facts.with_name(found));
            has_failed
        });
        let failed: Vec<_> = failed.collect();
        match check {
            Check::Mps => mps_failed = failed,
            Check::Gpus => findings.extend(mps_failed.iter().flat_map(|facts| facts.with_name(each_gpu(facts)))),
            _ => {}
        }
        match &remaining[..] {
            _ if findings.len() > before || count == 0 => {}
            [facts] => findings.push(check.ok(format!("{}: {ok_message}", facts.name))),
            _ => findings.push(check.ok(format!("{count} nodes: {ok_message}"))),
        }
    }
    findings
}

impl InspectedNode<'_> {
    fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.status.iter().flat_map(|status| &status.gpus)
    }

    fn with_name(&self, findings: Vec<Finding>) -> impl Iterator<Item = Finding> {
        findings
            .into_iter()
            .map(|finding| Finding { message: format!("{}: {}", self.name, finding.message), ..finding })
    }

    /// The reason and message of a condition of the GpuNode that is false.
    fn false_condition(&self, kind: &str) -> Option<(&str, &str)> {
        let found = condition::find(&self.status?.conditions, kind).filter(|condition| condition.status == "False")?;
        Some((&found.reason, &found.message))
    }

    fn not_ready_for(&self, reason: NodeReadyReason) -> Option<&str> {
        self.false_condition(READY).filter(|(own, _)| own.parse() == Ok(reason)).map(|(_, message)| message)
    }

    /// What is wrong with the node's pod of a DaemonSet.
    fn daemon(&self, check: Check, component: &str) -> Option<Finding> {
        self.cluster.chart_pods.as_ref().ok()?;
        let absent = format!("it has no pod of gpushare-{component}");
        match (self.pods.iter().find(|pod| is_component(**pod, component)), self.cluster.failed_create_of(component)) {
            (Some(pod), _) => problem(pod).map(|(reason, cause, cure)| check.failed(&reason, cause, cure)),
            (None, Some(why)) => Some(check.failed("PodsRefused", format!("{absent}: {why}"), REFUSED)),
            (None, None) => Some(check.failed(
                "NoPod",
                absent,
                "make the chart's node.tolerations cover the node's taints; with driver.gpuOperator, wait for the \
                 label nvidia.com/gpu.deploy.client=true",
            )),
        }
    }
}

fn labels(InspectedNode { name, node, .. }: &InspectedNode) -> Vec<Finding> {
    let (check, label) = (Check::Nodes, |key| node.labels().get(key).map_or("", String::as_str));
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let finding = if label(ENABLED_LABEL) != "true" {
        let message = format!("its label {ENABLED_LABEL} is {:?}, and only \"true\" counts", label(ENABLED_LABEL));
        check.failed("BadLabel", message, format!("kubectl label node {name} {ENABLED_LABEL}=true --overwrite"))
    } else if !conditions.any(|condition| condition.type_ == READY && condition.status == "True") {
        check.failed("NodeNotReady", "the node is not ready", format!("read `kubectl describe node {name}`"))
    } else if !["", "whole", "shared"].contains(&label(MODE_LABEL).to_lowercase().as_str()) {
        let message = format!("its label {MODE_LABEL} is {:?}, which is ignored", label(MODE_LABEL));
        check.warning("BadMode", message, "set it to whole or shared, or remove it")
    } else if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
        check.warning("Cordoned", "it is cordoned, and takes no new pods", format!("kubectl uncordon {name}"))
    } else {
        return Vec::new();
    };
    vec![finding]
}

fn plugin(facts: &InspectedNode) -> Vec<Finding> {
    let no_gpu_node = || {
        let cure = "if the plugin has not just started, read its log";
        facts.status.is_none().then(|| Check::Plugin.failed("NoReport", "the plugin has written no GpuNode", cure))
    };
    let gone = || {
        let why = facts.not_ready_for(NodeReadyReason::PluginGone)?;
        Some(Check::Plugin.failed("PluginGone", why, "read the plugin's log, and delete its pod if it hangs"))
    };
    Vec::from_iter(facts.daemon(Check::Plugin, "plugin").or_else(no_gpu_node).or_else(gone))
}

fn driver(facts: &InspectedNode) -> Vec<Finding> {
    let cure = "install the NVIDIA driver with its MPS programs, or set the chart's driver.root to its folder";
    let missing =
        facts.not_ready_for(NodeReadyReason::DriverMissing).map(|why| Check::Driver.failed("DriverMissing", why, cure));
    let out_of_reach = facts.not_ready_for(NodeReadyReason::CannotInjectDriver).map(|why| {
        Check::Driver.failed("CannotInjectDriver", why, "mend that on the node, which then becomes ready by itself")
    });
    let shares_wanted = !facts.node.labels().get(MODE_LABEL).is_some_and(|mode| mode.eq_ignore_ascii_case("whole"));
    let sharing = facts.status.and_then(|status| condition::find(&status.conditions, SHARING));
    let sharing = sharing.filter(|_| shares_wanted).and_then(|Condition { reason, message, .. }| {
        let cure =
            format!("do so, or keep the node for whole GPUs: kubectl label node {} {MODE_LABEL}=whole", facts.name);
        match reason.parse() {
            Ok(SharingReason::Supported) => None,
            Ok(SharingReason::DriverTooOld) => Some(Check::Driver.failed(reason, message, cure)),
            _ => Some(Check::Driver.warning(reason, message, cure)),
        }
    });
    missing.or(out_of_reach).into_iter().chain(sharing).collect()
}

fn other_plugin(facts: &InspectedNode) -> Vec<Finding> {
    let cure = "keep the other plugin off the node; for the GPU Operator, set devicePlugin.enabled=false in its chart";
    Vec::from_iter(
        facts
            .not_ready_for(NodeReadyReason::OtherPlugin)
            .map(|why| Check::OtherPlugin.failed("OtherPlugin", why, cure)),
    )
}

fn mps(facts: &InspectedNode) -> Vec<Finding> {
    if let Some(finding) = facts.daemon(Check::Mps, "keeper") {
        return vec![finding];
    }
    let faults = facts.gpus().filter(|gpu| gpu.health == Health::Faulted).map(|gpu| {
        let (reason, cure) = match gpu.mps {
            MpsState::Down => {
                ("MpsDown", "the keeper starts MPS again by itself: if this lasts, read the keeper's log")
            }
            _ => (
                "MpsFault",
                "the GPU's processes are killed and it is checked again: if this lasts, read the plugin's log",
            ),
        };
        Check::Mps.failed(reason, format!("GPU {}: {}", gpu.index, gpu.message.as_deref().unwrap_or(reason)), cure)
    });
    let unprotected = facts.false_condition(KILL_PROTECTION).map(|(reason, why)| {
        let cure: String = match reason.parse() {
            Ok(KillProtectionReason::NoKeeper) => "see why the node's keeper pod is not running".into(),
            Ok(KillProtectionReason::ClientNotHeld) => {
                format!("to replace an outdated keeper, run `kubectl drain {} {DRAIN_FLAGS}`", facts.name)
            }
            _ => "set the chart's keeper.holdSeconds above 0, on Linux 5.6 or later with ptrace allowed to root".into(),
        };
        Check::Mps.warning("NoKillProtection", format!("a killed pod can break its neighbours. {why}"), cure)
    });
    let outdated = facts.false_condition(KEEPER_UP_TO_DATE).map(|(reason, why)| {
        let cure = match reason.parse() {
            Ok(KeeperReason::WaitingForRollout) => "wait; if the upgrade has broken a node, run `helm rollback`".into(),
            _ => format!("when it suits you, run `kubectl drain {} {DRAIN_FLAGS}`", facts.name),
        };
        Check::Mps.warning("KeeperOutdated", why, cure)
    });
    faults.chain(unprotected).chain(outdated).collect()
}

fn each_gpu(facts: &InspectedNode) -> Vec<Finding> {
    let failed = facts.gpus().filter(|gpu| gpu.health == Health::Failed).map(|gpu| {
        let message = format!("GPU {} ({}): {}", gpu.index, gpu.uuid, gpu.message.as_deref().unwrap_or_default());
        Check::Gpus.failed(
            "GpuFailed",
            message,
            "look at `nvidia-smi` and `dmesg` on the node; a GPU that recovers comes back",
        )
    });
    let restricted =
        facts.spec.iter().flat_map(|spec| facts.gpus().flat_map(|gpu| restrictions::check(gpu, &spec.gpu(gpu.index))));
    failed
        .chain(facts.gpus().flat_map(|gpu| neighbours::check(Setting::Node(&facts.name), gpu)))
        .chain(restricted)
        .collect()
}

fn gpus(facts: &InspectedNode) -> Vec<Finding> {
    let has_failed_gpu = facts.gpus().any(|gpu| gpu.health == Health::Failed);
    let not_ready = facts.false_condition(READY).filter(|_| !has_failed_gpu).map(|(reason, why)| {
        let cure = match reason.parse() {
            Ok(NodeReadyReason::NotRegistered) => {
                "check that the kubelet runs, and that the chart's node.devicePluginDir is its folder"
            }
            _ => "this passes in seconds: if it lasts, read the plugin's log",
        };
        Check::Gpus.failed(reason, why, cure)
    });
    not_ready.into_iter().chain(each_gpu(facts)).collect()
}

#[cfg(test)]
mod tests {
    use gpushare_api::{GpuNode, condition::Verdict};
    use k8s_openapi::jiff::Timestamp;
    use serde_json::{from_value, json};

    use super::*;

    /// The check and the reason of each finding on a node with that report, and on a healthy one beside it.
    fn findings(ready: Verdict, gpu: Gpu) -> Vec<(Check, Option<String>)> {
        let healthy = (Verdict::yes("Serving", ""), Gpu { health: Health::Healthy, ..Gpu::default() });
        let (nodes, gpu_nodes) = [("sick", (ready, gpu)), ("well", healthy)]
            .into_iter()
            .map(|(name, (ready, gpu))| {
                let metadata = json!({"name": name, "labels": {ENABLED_LABEL: "true"}});
                let node = json!({"metadata": metadata, "status": {"conditions": [{"type": READY, "status": "True"}]}});
                let conditions = vec![ready.into_condition(READY, &[], Timestamp::UNIX_EPOCH)];
                let status = Some(GpuNodeStatus { conditions, gpus: vec![gpu], ..GpuNodeStatus::default() });
                (from_value::<Node>(node).unwrap(), GpuNode { status, ..GpuNode::new(name, Default::default()) })
            })
            .unzip();
        let found = check(&Facts { nodes: Ok(nodes), gpu_nodes: Ok(gpu_nodes), ..Facts::none() });
        found.into_iter().map(|finding| (finding.check, finding.reason)).collect()
    }

    #[test]
    fn a_node_has_one_failure_and_the_others_are_still_checked() {
        let gpu = |health, mps| Gpu { health, mps, ..Gpu::default() };
        for (closed, gpu, check, reason) in [
            ("PluginGone", gpu(Health::Healthy, MpsState::Active), Check::Plugin, "PluginGone"),
            ("DriverMissing", Gpu::default(), Check::Driver, "DriverMissing"),
            ("CannotInjectDriver", Gpu::default(), Check::Driver, "CannotInjectDriver"),
            ("OtherPlugin", Gpu::default(), Check::OtherPlugin, "OtherPlugin"),
            ("NoHealthyGpu", gpu(Health::Faulted, MpsState::Down), Check::Mps, "MpsDown"),
            ("NoHealthyGpu", gpu(Health::Faulted, MpsState::Fault), Check::Mps, "MpsFault"),
            ("NoHealthyGpu", gpu(Health::Failed, MpsState::Down), Check::Gpus, "GpuFailed"),
            ("NotRegistered", gpu(Health::Healthy, MpsState::Active), Check::Gpus, "NotRegistered"),
        ] {
            let expected = CHECKS.map(|(link, ..)| (link, (link == check).then(|| reason.to_owned())));
            assert_eq!(findings(Verdict::no(closed, ""), gpu), expected);
        }
    }

    #[test]
    fn faults_that_repeat_are_named_while_the_gpu_recovers_from_one() {
        let gpu = Gpu { health: Health::Faulted, mps: MpsState::Fault, faults_repeat: true, ..Gpu::default() };
        let found = findings(Verdict::no("NoHealthyGpu", ""), gpu);
        let reasons: Vec<_> = found.iter().filter_map(|(_, reason)| reason.as_deref()).collect();
        assert_eq!(reasons, ["MpsFault", "GpuFaultsRepeated"]);
    }
}
