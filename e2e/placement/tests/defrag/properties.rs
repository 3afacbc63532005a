//! On random small clusters, a plan makes the room that it claims, moves no pod that it may not, and is the smallest.

use std::cmp::Reverse;

use fastrand::Rng;
use gpushare_api::gpu_settings::GpuSettings;
use gpushare_operator::placement::defrag::{DefragPlan, MAX_MOVES, NoPlan};
use serde_json::json;

use super::world::{Machine, Running, Workload, World};

const SEEDS: u64 = 800;
const NAMESPACES: [&str; 2] = ["a", "b"];

fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(0..count) == 0
}

fn machine(rng: &mut Rng, name: &str) -> Machine {
    let gpus: Vec<_> = (0..rng.u32(1..=3)).map(|_| if one_in(rng, 5) { 23 } else { 15 }).collect();
    let mut machine = Machine::new(name, &gpus, if one_in(rng, 3) { "y" } else { "x" }, one_in(rng, 8));
    let settings = match rng.u32(0..10) {
        0 => Some(GpuSettings { cordoned: true, ..GpuSettings::default() }),
        1 => Some(GpuSettings { reserved_for: Some("a".into()), ..GpuSettings::default() }),
        _ => None,
    };
    machine.gpu_node.spec.gpus.extend(settings);
    machine
}

fn workload(rng: &mut Rng, name: &str, gib: u32, whole: u32) -> Workload {
    let share = match rng.u32(0..24) {
        0 => ("spread", json!({"placement": "Spread"})),
        1 => ("together", json!({"placement": "SameGpu"})),
        2 => ("alone", json!({"isolation": "PerShare"})),
        3 => ("ours", json!({"isolation": "PerNamespace"})),
        4 => ("picky", json!({"gpuModels": ["T4"]})),
        _ => ("plain", json!({})),
    };
    let controller = [None, Some("Job"), Some("DaemonSet"), Some("StatefulSet")].get(rng.usize(0..30)).copied();
    Workload {
        namespace: NAMESPACES[usize::from(one_in(rng, 3))],
        whole,
        share: (share.0.into(), share.1),
        controller: controller.unwrap_or(Some("ReplicaSet")),
        priority: i32::from(one_in(rng, 20)),
        cpus: if one_in(rng, 6) { 4 } else { 0 },
        pool: one_in(rng, 8).then_some("x"),
        tolerates: rng.bool(),
        has_volume: one_in(rng, 8),
        guarded: one_in(rng, 5),
        ..Workload::new(name, gib)
    }
}

/// Each GPU is filled by itself, as if the pods in between had come and gone.
fn world(rng: &mut Rng) -> World {
    let machines: Vec<_> = ["n", "o", "p"][..rng.usize(1..=3)].iter().map(|name| machine(rng, name)).collect();
    let mut world = World::new(machines.clone(), one_in(rng, 3).then_some(1));
    for machine in &machines {
        let gpus = &machine.gpu_node.status.as_ref().unwrap().gpus;
        for (gpu, slot) in gpus.iter().flat_map(|gpu| (0..3).map(move |slot| (gpu, slot))) {
            let (gib, whole) = if one_in(rng, 15) { (0, 1) } else { (rng.u32(1..=6), 0) };
            let mut workload = workload(rng, &format!("{}-{slot}", gpu.uuid), gib, whole);
            workload.bypasses = gpus.len() == 1 && one_in(rng, 10);
            let request = world.state.request_of(&workload.pod());
            let capacity = &world.state.node_info(&machine.name).unwrap().capacity.gpus[gpu.index as usize];
            let fits = match whole {
                0 => capacity.takes_share(world.state.fit_input(&request)).is_ok(),
                _ => capacity.takes_whole(&request),
            };
            if fits && !one_in(rng, 5) && world.nodes_for(&workload, None).contains(&machine.name) {
                world.run(workload, &gpu.uuid);
            }
        }
    }
    world
}

struct Case {
    world: World,
    waiting: Workload,
    disruptions_allowed: usize,
}

impl Case {
    fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (mut world, disruptions_allowed) = (world(rng), rng.usize(0..=1));
        NAMESPACES.iter().for_each(|namespace| world.allow_disruptions(namespace, disruptions_allowed));
        let (gib, whole) =
            [(0, 1), (0, 1), (0, 2), (8, 1)].get(rng.usize(0..10)).copied().unwrap_or((rng.u32(11..=15), 0));
        Self { world, waiting: workload(rng, "waiting", gib, whole), disruptions_allowed }
    }

    fn may_move(&self, pods: &[Running]) -> bool {
        let is_free = |Running { workload, .. }: &Running| {
            let everyone = self.world.running.iter().map(|running| &running.workload).chain([&self.waiting]);
            let share = |of: &Workload| (of.namespace, of.gib > 0 && of.share.0 == "together");
            let has_company = share(workload).1 && everyone.filter(|other| share(other) == share(workload)).count() > 1;
            matches!(workload.controller, Some("ReplicaSet" | "StatefulSet"))
                && !workload.bypasses
                && !has_company
                && workload.priority <= self.waiting.priority
        };
        let guarded =
            |namespace| pods.iter().filter(|p| p.workload.guarded && p.workload.namespace == namespace).count();
        pods.iter().all(is_free)
            && NAMESPACES.into_iter().all(|namespace| guarded(namespace) <= self.disruptions_allowed)
    }

    fn size_of(&self, gpu: &str) -> u32 {
        let mut gpus = self.world.machines.iter().flat_map(|machine| &machine.gpu_node.status.as_ref().unwrap().gpus);
        gpus.find(|own| own.uuid == gpu).unwrap().shareable_gib
    }

    fn gib(&self, pod: &Running) -> u32 {
        if pod.workload.whole > 0 { self.size_of(&pod.gpus) } else { pod.workload.gib }
    }

    fn cost(&self, pods: &[Running]) -> (usize, u32) {
        (pods.len(), pods.iter().map(|pod| self.gib(pod)).sum())
    }

    /// Checks the plan, and gives its cost.
    fn check(&self, plan: &DefragPlan) -> (usize, u32) {
        let find = |key| self.world.running.iter().find(|running| running.workload.key() == key).unwrap().clone();
        let pods: Vec<_> = plan.moves.iter().map(|step| find(step.pod.key.clone())).collect();
        assert!(
            self.may_move(&pods),
            "it moves a pod that it may not: {:#?}",
            Vec::from_iter(pods.iter().map(|p| &p.workload))
        );
        assert!(pods.iter().zip(&plan.moves).all(|(pod, step)| pod.gpus == *step.from.uuid));
        let held = Vec::from_iter(plan.gpus.iter().map(|gpu| &*gpu.uuid)).join(",");
        let claimed: Vec<_> = plan.moves.iter().map(|step| step.to.uuid.to_string()).chain([held.clone()]).collect();
        assert_eq!(self.world.replay(&self.waiting, &held, &pods, false), Some(claimed));
        assert!(self.world.replay(&self.waiting, &held, &pods, true).is_some(), "it fails if pods exit at once");
        self.cost(&pods)
    }

    /// Tries every set of one node's pods that costs less than `limit`.
    fn cheaper_moves(&mut self, limit: (usize, u32)) -> Option<Vec<String>> {
        for node in self.world.nodes_for(&self.waiting, None) {
            let is_candidate = |pod: &&Running| pod.node == node && self.may_move(std::slice::from_ref(pod));
            let mut here: Vec<_> = self.world.running.iter().filter(is_candidate).cloned().collect();
            here.sort_by_key(|pod| (Reverse(self.gib(pod)), pod.workload.key()));
            for set in (1u32..1 << here.len()).filter(|set| set.count_ones() as usize <= limit.0) {
                let pods: Vec<_> = (0..here.len()).filter(|at| set >> at & 1 == 1).map(|at| here[at].clone()).collect();
                if self.cost(&pods) < limit
                    && self.may_move(&pods)
                    && let Some(held) = self.world.gpus_without(&self.waiting, &pods)
                    && pods.iter().all(|pod| held.contains(&pod.gpus))
                    && let Some(gpus) = self.world.replay(&self.waiting, &held, &pods, false)
                    && pods.iter().zip(&gpus).all(|(pod, gpu)| self.size_of(gpu) >= self.gib(pod))
                {
                    return Some(pods.into_iter().map(|pod| pod.workload.name).collect());
                }
            }
        }
        None
    }
}

#[test]
fn a_plan_makes_room_moves_only_what_it_may_and_is_the_smallest() {
    let (mut plans, mut without_plan) = (Vec::new(), 0);
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut case = Case::new(seed);
        let nodes = case.world.nodes_for(&case.waiting, None);
        let fits = case.world.filter(&case.waiting.pod(), nodes).is_ok();
        let result = case.world.plan(&case.waiting, 100_000);
        assert_eq!(result == Err(NoPlan::NotNeeded), fits);
        match result {
            Ok(plan) => {
                let cost = case.check(&plan);
                assert_eq!(case.cheaper_moves(cost), None, "the plan costs {cost:?}");
                plans.push((case.waiting.whole, plan));
            }
            Err(NoPlan::NotNeeded) => {}
            Err(NoPlan::Impossible) => {
                assert_eq!(case.cheaper_moves((MAX_MOVES, u32::MAX)), None, "no plan was found");
                without_plan += 1;
            }
            Err(NoPlan::SearchLimit) => panic!("the search gave up on a small cluster"),
        }
    }
    let count = |is_counted: fn(u32, &DefragPlan) -> bool| {
        plans.iter().filter(|(whole, plan)| is_counted(*whole, plan)).count()
    };
    let counts = [
        without_plan,
        count(|whole, _| whole == 0),
        count(|whole, _| whole == 1),
        count(|whole, _| whole == 2),
        count(|_, plan| plan.moves.len() >= 3),
        count(|_, plan| plan.moves.iter().any(|step| step.to.node != step.from.node)),
    ];
    assert!(
        counts.iter().zip([200, 80, 80, 4, 10, 80]).all(|(count, least)| *count >= least),
        "too few cases: {counts:?}"
    );
}
