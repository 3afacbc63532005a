//! Finds what harms the pods of a GPU, whatever its health at this moment: faults that repeat, a quarantined pod,
//! contexts that run out, and memory in use outside every share.

use gpushare_api::{
    key::Key,
    node::{Gpu, Health, Quarantine},
};

use super::finding::{Check, Finding};

#[derive(Clone, Copy)]
pub enum Setting<'a> {
    /// A cluster's node, by name.
    Node(&'a str),
    /// One with no Kubernetes, whose tenants are runs.
    Machine,
}

pub fn check(setting: Setting, gpu: &Gpu) -> Vec<Finding> {
    let (check, index, mut findings) = (Check::Gpus, gpu.index, Vec::new());
    let (read_events, tenants, there) = match setting {
        Setting::Node(node) => (format!("`kubectl describe gpunode {node}` has the events"), "pods", " on the node"),
        Setting::Machine => ("if it repeats, try each program alone under compute-sanitizer".into(), "runs", ""),
    };
    for tenant in gpu.tenants.iter().filter(|tenant| tenant.quarantine == Some(Quarantine::Quarantined)) {
        let message = format!(
            "GPU {index}: the pod {}/{}, or one that it replaces, was shown to fault a GPU, and is kept apart",
            tenant.namespace, tenant.pod
        );
        findings.push(check.failed(
            "GpuQuarantined",
            message,
            "mend or remove it: while it is busy, the others take turns with it",
        ));
    }
    if gpu.faults_repeat {
        let message = format!("GPU {index} keeps faulting, and the cause is not known yet");
        findings.push(check.failed(
            "GpuFaultsRepeated",
            message,
            format!("wait for the next fault to show it; {read_events}"),
        ));
    } else if gpu.recent_faults > 0 && gpu.health == Health::Healthy {
        let message = format!("GPU {index} has had {} fault(s) in the last hour", gpu.recent_faults);
        findings.push(check.warning("RecentFaults", message, read_events));
    }
    if let Some(most) = gpu.tenants.iter().max_by_key(|tenant| tenant.processes).filter(|_| gpu.is_short_of_contexts())
    {
        let message = format!(
            "GPU {index} has {} of {} MPS contexts in use, and {} are those of {}",
            gpu.contexts,
            gpu.max_contexts,
            most.processes,
            Key::new(&most.namespace, &most.pod)
        );
        findings.push(check.warning("FewContexts", message, "run fewer CUDA processes: each takes one"));
    }
    if gpu.external_gib > 0 {
        let message = format!("GPU {index} has lost {} GiB to processes that have no share", gpu.external_gib);
        let cure = format!("stop them, if they need not run there: `nvidia-smi`{there} lists them");
        let held: u32 = gpu.tenants.iter().filter_map(|tenant| tenant.limit_gib).sum();
        findings.push(if held > 0 && held + gpu.external_gib > gpu.shareable_gib {
            check.failed("ExternalMemory", format!("{message}, so its {tenants} cannot fill their shares"), cure)
        } else {
            check.warning("ExternalMemory", message, cure)
        });
    }
    findings
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::Tenant;

    use super::{super::finding::Outcome::*, *};

    #[test]
    fn each_kind_of_trouble_has_its_finding() {
        let tenant = |quarantine| vec![Tenant { limit_gib: Some(4), quarantine, ..Tenant::default() }];
        let gpu = || Gpu {
            health: Health::Healthy,
            shareable_gib: 15,
            max_contexts: 48,
            tenants: tenant(None),
            ..Gpu::default()
        };
        for (gpu, expected) in [
            (Gpu { contexts: 43, tenants: tenant(Some(Quarantine::Suspect)), ..gpu() }, None),
            (Gpu { recent_faults: 1, ..gpu() }, Some(("RecentFaults", Warning))),
            (Gpu { recent_faults: 2, faults_repeat: true, ..gpu() }, Some(("GpuFaultsRepeated", Failed))),
            (Gpu { tenants: tenant(Some(Quarantine::Quarantined)), ..gpu() }, Some(("GpuQuarantined", Failed))),
            (Gpu { contexts: 44, ..gpu() }, Some(("FewContexts", Warning))),
            (Gpu { external_gib: 11, ..gpu() }, Some(("ExternalMemory", Warning))),
            (Gpu { external_gib: 12, ..gpu() }, Some(("ExternalMemory", Failed))),
        ] {
            let findings = check(Setting::Node("n"), &gpu);
            let found: Vec<_> =
                findings.iter().map(|finding| (finding.reason.as_deref().unwrap(), finding.status)).collect();
            assert_eq!(found, Vec::from_iter(expected));
        }
    }
}
