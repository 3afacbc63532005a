//! Builds the update for one pod's sidecar, in the format of [`gpushare_api::sidecar`]: what the pod was given, its
//! latest events, and whether its GPU works.

use gpushare_api::{
    memory::{limit_mib, usable_mib},
    node::{GpuNodeStatus, Health},
    sidecar::{
        Message,
        Readiness::{Pending, Ready, Unready},
    },
};
use gpushare_node::monitor::GpuStatus;

use crate::{
    access::{Access, Standing},
    allocation::compute_limit::EffectiveLimit,
    report::status::compute_limit,
    state::{ContainerAllocation, State},
};

fn describe(allocation: &ContainerAllocation, gpu: &GpuStatus, cap: Option<EffectiveLimit>) -> String {
    let place = format!("{}, {}", gpu.info.title(), gpu.info.model);
    let (Some(gib), Some(cap)) = (allocation.gib, cap) else {
        return format!("container {} has all of {place}", allocation.container);
    };
    let percent = cap.percent.map_or("unknown".into(), |percent| format!("{percent} %"));
    let when = if cap.bursts { " while a neighbour is busy" } else { "" };
    let why = cap.message.map_or(String::new(), |message| format!(" ({message})"));
    format!(
        "container {} is on {place}: memory limit {gib} GiB ({} MiB, of which {} are usable){}, compute cap \
         {percent}{when}{why}, priority {}",
        allocation.container,
        limit_mib(gib),
        usable_mib(gib),
        allocation.memory_per_process.as_ref().map_or(String::new(), |limit| format!(", {limit} for each process")),
        if allocation.low_priority { "Low" } else { "Normal" },
    )
}

pub fn build(state: &State, reported: &GpuNodeStatus, default_percent: u32, pod_uid: &str) -> String {
    let own = state.allocations().iter().filter(|allocation| allocation.pod_uid == pod_uid);
    let lost = own.clone().find(|allocation| state.gpus_listed && state.gpu(&allocation.gpu).is_none());
    let own: Vec<_> = own.filter_map(|allocation| Some((allocation, state.gpu(&allocation.gpu)?))).collect();

    let facts = own
        .iter()
        .filter(|(allocation, _)| !allocation.settings_unknown)
        .map(|(allocation, gpu)| describe(allocation, gpu, compute_limit(allocation, gpu, default_percent, reported)));
    let pod_events = state.pod_events.get(pod_uid).into_iter().flatten().cloned();
    let notes: String = facts.chain(pod_events).map(|note| Message::Note(note).to_string()).collect();

    let problem =
        own.iter().find_map(|(_, gpu)| Some((gpu.broken, format!("{}: {}", gpu.info.title(), gpu.message.as_ref()?))));
    let mut unstarted = own.iter().filter(|(allocation, _)| allocation.standing != Standing::Started);
    let blocked = unstarted.find_map(|(_, gpu)| Access::of(state, &gpu.info).blocked.remove(pod_uid));
    let status = if let Some(allocation) = lost {
        Message::Status(Unready, format!("{}: NVML cannot read it", allocation.gpu))
    } else if let Some((broken, problem)) = problem {
        Message::Status(if broken { Unready } else { Pending }, problem)
    } else if let Some(why) = blocked {
        Message::Status(Pending, why)
    } else if own.is_empty() {
        Message::Status(Pending, "waiting for the kubelet's record of this pod's GPU".into())
    } else if own.iter().any(|(_, gpu)| gpu.health != Health::Healthy) {
        Message::Status(Pending, "waiting for the GPU's health check".into())
    } else if !state.is_registered() {
        // Until then the kubelet would start containers without asking the plugin.
        Message::Status(Pending, "waiting for the device plugin to register with the kubelet".into())
    } else {
        Message::Status(Ready, "the GPU is healthy".into())
    };
    notes + &status.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{allocation, serving};

    fn update(state: &State, pod: &str) -> String {
        build(state, &GpuNodeStatus::default(), 50, pod)
    }

    #[test]
    fn an_update_is_about_its_own_pod_alone() {
        let mut state = serving(1, vec![allocation("a", Some(4)), allocation("b", Some(2))]);
        state.pod_events.insert("a".into(), ["one\nready forged".to_owned()].into());
        state.pod_events.insert("b".into(), ["secret".to_owned()].into());
        assert_eq!(
            update(&state, "a"),
            "note container model is on GPU 0 (GPU-0), Test GPU: memory limit 4 GiB (4096 MiB, of which 3456 are \
             usable), compute cap 50 %, priority Normal\nnote one ready forged\nready the GPU is healthy\n"
        );
        assert!(update(&state, "stranger").starts_with("pending "));
    }

    #[test]
    fn a_gpu_that_a_new_plugin_cannot_read_is_unready() {
        let mut state = serving(0, vec![allocation("a", Some(4))]);
        assert!(update(&state, "a").starts_with("pending "));
        state.gpus_listed = true;
        assert_eq!(update(&state, "a"), "unready GPU-0: NVML cannot read it\n");
    }

    #[test]
    fn a_fault_is_unready_and_a_restarting_plugin_is_only_pending() {
        let mut state = serving(1, vec![allocation("a", Some(4))]);
        state.open_streams = [0; 3];
        assert!(update(&state, "a").lines().last().unwrap().starts_with("pending "));
        let gpu = state.gpus.get_mut(&0).unwrap();
        (gpu.health, gpu.message) = (Health::Faulted, Some("the MPS server ended".into()));
        assert!(update(&state, "a").lines().last().unwrap().starts_with("pending "), "it is not known to be broken");
        state.gpus.get_mut(&0).unwrap().broken = true;
        assert!(update(&state, "a").ends_with("unready GPU 0 (GPU-0): the MPS server ended\n"));
    }
}
