//! What a sidecar is told: lines of `note TEXT`, then one of `ready TEXT`, `unready TEXT` or `pending TEXT`.
//!
//! Sidecars outlive many upgrades of the plugin. They skip words that they do not know; these four never change.

use gpushare_api::node::{GpuNodeStatus, Health};

use crate::{
    allocation::{compute_limit::InForce, limits},
    report::status::compute_limit,
    state::{GpuState, Holding, State},
};

fn line(word: &str, text: &str) -> String {
    format!("{word} {}\n", text.replace(char::is_control, " "))
}

fn describe(holding: &Holding, gpu: &GpuState, cap: Option<InForce>) -> String {
    let place = format!("{}, {}", gpu.title(), gpu.card.model);
    let (Some(gib), Some(cap)) = (holding.gib, cap) else {
        return format!("container {} has all of {place}", holding.container);
    };
    let percent = cap.percent.map_or("unknown".into(), |percent| format!("{percent} %"));
    let why = cap.message.map_or(String::new(), |message| format!(" ({message})"));
    format!(
        "container {} is on {place}: memory limit {gib} GiB ({} MiB, of which {} are usable){}, compute cap \
         {percent}{why}, priority {}",
        holding.container,
        limits::limit_mib(gib),
        limits::usable_mib(gib),
        holding.process_limit.as_ref().map_or(String::new(), |limit| format!(", {limit} for each process")),
        if holding.low_priority { "Low" } else { "Normal" },
    )
}

pub fn of(state: &State, reported: &GpuNodeStatus, default_percent: u32, pod_uid: &str) -> String {
    let own = state.holdings().iter().filter(|holding| holding.pod_uid == pod_uid);
    let lost = own.clone().find(|holding| state.surveyed && state.gpu(&holding.gpu).is_none());
    let own: Vec<_> = own.filter_map(|holding| Some((holding, state.gpu(&holding.gpu)?))).collect();

    let facts =
        own.iter().map(|(holding, gpu)| describe(holding, gpu, compute_limit(holding, gpu, default_percent, reported)));
    let history = state.history.get(pod_uid).into_iter().flatten().cloned();
    let notes: String = facts.chain(history).map(|note| line("note", &note)).collect();

    let trouble =
        own.iter().find_map(|(_, gpu)| Some((gpu.broken, format!("{}: {}", gpu.title(), gpu.message.as_ref()?))));
    let verdict = if let Some(holding) = lost {
        line("unready", &format!("{}: NVML cannot read it", holding.gpu))
    } else if let Some((broken, trouble)) = trouble {
        line(if broken { "unready" } else { "pending" }, &trouble)
    } else if own.is_empty() {
        line("pending", "waiting for the kubelet's record of this pod's GPU")
    } else if own.iter().any(|(_, gpu)| gpu.health != Health::Healthy) {
        line("pending", "waiting for the GPU's health check")
    } else if !state.is_registered() {
        // Until then the kubelet would start containers without asking the plugin.
        line("pending", "waiting for the device plugin to register with the kubelet")
    } else {
        line("ready", "the GPU is healthy")
    };
    notes + &verdict
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{holding, serving};

    fn told(state: &State, pod: &str) -> String {
        of(state, &GpuNodeStatus::default(), 50, pod)
    }

    #[test]
    fn a_pod_hears_of_itself_alone() {
        let mut state = serving(1, vec![holding("a", Some(4)), holding("b", Some(2))]);
        state.history.insert("a".into(), ["one\nready forged".to_owned()].into());
        state.history.insert("b".into(), ["secret".to_owned()].into());
        assert_eq!(
            told(&state, "a"),
            "note container model is on GPU 0 (GPU-0), Test GPU: memory limit 4 GiB (4096 MiB, of which 3456 are \
             usable), compute cap 50 %, priority Normal\nnote one ready forged\nready the GPU is healthy\n"
        );
        assert!(told(&state, "stranger").starts_with("pending "));
    }

    #[test]
    fn a_gpu_that_a_new_plugin_cannot_read_is_unready() {
        let mut state = serving(0, vec![holding("a", Some(4))]);
        assert!(told(&state, "a").starts_with("pending "));
        state.surveyed = true;
        assert_eq!(told(&state, "a"), "unready GPU-0: NVML cannot read it\n");
    }

    #[test]
    fn a_fault_is_unready_and_a_restarting_plugin_is_only_pending() {
        let mut state = serving(1, vec![holding("a", Some(4))]);
        state.streams = [0; 3];
        assert!(told(&state, "a").lines().last().unwrap().starts_with("pending "));
        let gpu = state.gpus.get_mut(&0).unwrap();
        (gpu.health, gpu.message) = (Health::Faulted, Some("the MPS server ended".into()));
        assert!(told(&state, "a").lines().last().unwrap().starts_with("pending "), "doubt is not a fault");
        state.gpus.get_mut(&0).unwrap().broken = true;
        assert!(told(&state, "a").ends_with("unready GPU 0 (GPU-0): the MPS server ended\n"));
    }
}
