//! Finds the pod and the container that a process is in, from its cgroup and its mounts. It needs no API server.

use std::{collections::HashMap, fs, sync::Mutex};

use gpushare_node::{allocation::Owner, process::ProcFs};

/// More containers than a node runs at once.
const MAX_CACHED_NAMES: usize = 2048;

/// The node's processes. An owner's workload is its pod's UID.
pub fn process_table() -> ProcFs {
    // By container ID. A mount table is slow to read, and a process that has changed its own still gets the name.
    let names = Mutex::new(HashMap::<String, String>::new());
    ProcFs::new(move |pid| {
        let read = |file| Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned());
        let owner = parse(&read("cgroup")?)?;
        let mut names = names.lock().unwrap();
        let container = names.get(&owner.container_id).cloned().or_else(|| {
            let name = container_name(&read("mountinfo")?, &owner.workload)?.to_owned();
            if names.len() >= MAX_CACHED_NAMES {
                names.clear();
            }
            names.insert(owner.container_id.clone(), name.clone());
            Some(name)
        });
        Some(Owner { container, ..owner })
    })
}

/// Reads `/proc/PID/mountinfo`. The kubelet mounts `pods/UID/containers/NAME/FILE` into every container, as its
/// termination log. The first UID in a path counts, because a pod chooses the names inside its own volumes.
fn container_name<'a>(mounts: &'a str, pod_uid: &str) -> Option<&'a str> {
    mounts.lines().find_map(|line| {
        let (_, in_pod) = line.split(' ').nth(3)?.split_once(pod_uid)?;
        Some(in_pod.strip_prefix("/containers/")?.split_once('/')?.0)
    })
}

/// Reads `/proc/PID/cgroup`, as either cgroup version and either of the kubelet's drivers writes it. The outermost pod
/// counts, because a container may create cgroups of any name below its own.
fn parse(cgroups: &str) -> Option<Owner> {
    cgroups.lines().find_map(|line| {
        let mut segments = line.splitn(3, ':').nth(2)?.split(['/', ':']);
        let workload = segments.find_map(pod_uid)?;
        // CRI-O's monitor of a container has a cgroup with the container's ID. If it is killed, the container's exit
        // is never noticed.
        let mut segments = segments.take_while(|segment| !segment.starts_with("crio-conmon"));
        let container_id = segments.find_map(container_id)?.to_owned();
        Some(Owner { workload, container_id, container: None })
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

    const UID: &str = "0a1b2c3d-0000-4000-8000-123456789abc";

    #[test]
    fn the_monitor_of_a_cri_o_container_is_not_part_of_it() {
        let (flat, id) = (UID.replace('-', "_"), "c".repeat(64));
        let in_pod = |scope: &str| parse(&format!("0::/kubepods.slice/kubepods-pod{flat}.slice/{scope}\n"));
        assert_eq!(in_pod(&format!("crio-{id}.scope")).unwrap().container_id, id);
        assert_eq!(in_pod(&format!("crio-conmon-{id}.scope")), None);
        assert_eq!(parse(&format!("4:memory:/kubepods/pod{UID}/crio-conmon-{id}\n")), None);
    }

    #[test]
    fn the_termination_log_names_the_container_and_a_volume_cannot() {
        let mount = |root: String| format!("7 6 8:1 {root} /somewhere rw - ext4 /dev/sda1 rw\n");
        let volume = mount(format!("/pods/{UID}/volumes/kubernetes.io~empty-dir/v/{UID}/containers/forged/1"));
        let log = mount(format!("/var/lib/kubelet/pods/{UID}/containers/model/5f3a9c1e"));
        assert_eq!(container_name(&volume, UID), None);
        assert_eq!(container_name(&(volume + &log), UID), Some("model"));
        assert_eq!(container_name(&log, "another-pod"), None);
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
                prop_assert_eq!(parse(&text), Some(Owner { workload: uid.clone(), container_id: id.clone(), container: None }));
            }
        }
    }
}
