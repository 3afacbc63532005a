//! Finds the pod and the container that a process is in, from its cgroup.

use std::fs;

use gpushare_node::{allocation::Owner, process::ProcFs};

/// The node's processes. An owner's workload is its pod's UID.
pub fn process_table() -> ProcFs {
    ProcFs::new(|pid| parse(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?))
}

/// Reads `/proc/PID/cgroup`, as either cgroup version and either of the kubelet's drivers writes it. The outermost pod
/// counts, because a container may create cgroups of any name below its own.
fn parse(cgroups: &str) -> Option<Owner> {
    cgroups.lines().find_map(|line| {
        let mut segments = line.splitn(3, ':').nth(2)?.split(['/', ':']);
        let workload = segments.find_map(pod_uid)?;
        let container_id = segments.find_map(container_id)?.to_owned();
        Some(Owner { workload, container_id })
    })
}

fn pod_uid(segment: &str) -> Option<String> {
    let uid = segment.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() == 36 && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')).then_some(uid)
}

fn container_id(segment: &str) -> Option<&str> {
    let id = segment.trim_end_matches(".scope").rsplit('-').next()?;
    (id.len() == 64 && id.bytes().all(|b| b.is_ascii_hexdigit())).then_some(id)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    #[test]
    fn the_nodes_own_processes_are_in_no_container() {
        assert_eq!(parse("0::/system.slice/containerd.service\n"), None);
        assert_eq!(parse("0::/kubepods.slice/kubepods-burstable.slice\n"), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_layout_gives_the_outermost_container(
            uid in "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
            id in "[0-9a-f]{64}",
            inner in "(/pod[0-9a-f]{36}/[0-9a-f]{64}|/[a-z.:]{1,9})?",
        ) {
            let flat = uid.replace('-', "_");
            for text in [
                format!("5:cpu:/\n4:memory:/kubepods/burstable/pod{uid}/{id}{inner}\n"),
                format!("0::/../../kubepods-besteffort-pod{flat}.slice/cri-containerd-{id}.scope{inner}\n"),
                format!("0::/kubepods.slice/kubepods-pod{flat}.slice/crio-{id}.scope/container{inner}\n"),
                format!("0::/system.slice/containerd.service/kubepods-pod{flat}.slice:cri-containerd:{id}{inner}\n"),
            ] {
                prop_assert_eq!(parse(&text), Some(Owner { workload: uid.clone(), container_id: id.clone() }));
            }
        }
    }
}
