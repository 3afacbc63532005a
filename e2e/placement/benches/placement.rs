//! Times filter and prioritize, from the request's JSON to the answer's, and the cache's work for one pod's change.
//! It fails if a target is missed.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpushare_api::names::{MEMORY_RESOURCE, WHOLE_RESOURCE};
use gpushare_operator::{
    placement::{
        advisor,
        cluster::ClusterState,
        defrag::Planner,
        extender::{self, ExtenderArgs},
        preemption::Budgets,
        queue::PendingQueue,
    },
    watch::Key,
};
use k8s_openapi::{
    api::core::v1::Pod,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::OwnerReference},
};
use placement_trials::objects::{bind, join, node, pod, start, with_priority};
use serde_json::json;

const TARGET: Duration = Duration::from_millis(5);
/// For ten times the nodes: ten times, and some for a cluster state that has outgrown the processor's cache.
const MOST_GROWTH: f64 = 13.0;
const ROUNDS: usize = 101;

struct Cluster {
    state: ClusterState,
    nodes: Vec<String>,
    some_pod: Pod,
}

/// Nodes of 8 GPUs with up to four pods on each. Every node has room for 8 GiB.
fn cluster(nodes: usize) -> Cluster {
    let (mut state, mut rng, mut some_pod) = (ClusterState::default(), Rng::with_seed(1), Pod::default());
    let nodes: Vec<_> = (0..nodes).map(|index| format!("gpu-pool-{index}.region.compute.internal")).collect();
    let (api_version, kind) = ("apps/v1".into(), "ReplicaSet".into());
    let owner = OwnerReference { api_version, kind, controller: Some(true), ..OwnerReference::default() };
    for name in &nodes {
        let (mut node, gpu_node) = node(name, &[("NVIDIA H100 80GB HBM3", 78); 8]);
        let allocatable = node.status.get_or_insert_default().allocatable.get_or_insert_default();
        allocatable.insert("pods".into(), Quantity("110".into()));
        state.set_node(name, Some(&node));
        state.set_gpu_node(name, Some(&gpu_node));
        for gpu in 0..8 {
            for slot in 0..rng.u32(0..=4) {
                let pod = pod(&format!("{name}-{gpu}-{slot}"), &[(MEMORY_RESOURCE, rng.u32(1..=17))]);
                some_pod = join(pod, &format!("share-{}", rng.u32(0..100)), json!({}));
                bind(&mut some_pod, name, &format!("{name}-{gpu}"));
                start(&mut some_pod);
                some_pod.metadata.owner_references = Some(vec![owner.clone()]);
                state.set_pod(&Key::of(&some_pod.metadata), Some(&some_pod));
            }
        }
    }
    Cluster { state, nodes, some_pod }
}

/// The two take turns, so that both meet the same machine, and neither finds its cluster state still in the processor's cache.
fn medians(mut works: [impl FnMut() -> Result<()>; 2]) -> Result<[Duration; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (work, times) in works.iter_mut().zip(&mut times) {
            let started = Instant::now();
            work()?;
            times.push(started.elapsed());
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1))
}

/// A hundred workloads of high priority that no node has room for, and the time for one pass over them all.
fn queue(cluster: &mut Cluster) -> Result<(PendingQueue, Duration)> {
    let mut queue = PendingQueue::default();
    for number in 0..100 {
        let name = format!("waiting-{number}");
        let mut pod = with_priority(join(pod(&name, &[(MEMORY_RESOURCE, 78); 2]), &name, json!({})), 10);
        pod.spec.get_or_insert_default().preemption_policy = Some("Never".into());
        cluster.state.set_pod(&Key::of(&pod.metadata), Some(&pod));
        let args = ExtenderArgs { pod, node_names: cluster.nodes.clone() };
        extender::filter(&cluster.state, &mut queue, args, Instant::now());
    }
    ensure!(queue.count() == 100, "a pod that fits nowhere was not refused");
    let started = Instant::now();
    queue.steps(&mut cluster.state, &Budgets::default(), started);
    Ok((queue, started.elapsed()))
}

/// The time for one search for the pods whose move would empty a node, which locks the cache as a pass does.
fn defrag_search(cluster: &mut Cluster) -> Result<Duration> {
    let pod = pod("eight-gpus", &[(WHOLE_RESOURCE, 8)]);
    let key = Key::of(&pod.metadata);
    cluster.state.set_pod(&key, Some(&pod));
    let (state, budgets, started) = (&cluster.state, &Budgets::default(), Instant::now());
    let planner = Planner { cluster: state, budgets, obstacle: &|_| None, max_steps: advisor::MAX_STEPS };
    let plan = planner.plan(state.pod(&key).context("the pod asks for no GPU")?, &cluster.nodes);
    ensure!(plan.is_ok() || cluster.nodes.len() > 1_000, "no plan was found: {plan:?}");
    Ok(started.elapsed())
}

fn answering(cluster: &Cluster, mut queue: PendingQueue, pod: &Pod) -> Result<impl FnMut() -> Result<()>> {
    let request = serde_json::to_vec(&ExtenderArgs { pod: pod.clone(), node_names: cluster.nodes.clone() })?;
    Ok(move || {
        let filtered = extender::filter(&cluster.state, &mut queue, serde_json::from_slice(&request)?, Instant::now());
        ensure!(filtered.node_names.len() == cluster.nodes.len(), "a node with room was refused");
        let scores = extender::prioritize(&cluster.state, serde_json::from_slice(&request)?);
        black_box((serde_json::to_vec(&filtered)?, serde_json::to_vec(&scores)?));
        Ok(())
    })
}

fn changing(cluster: &mut Cluster) -> impl FnMut() -> Result<()> {
    let key = Key::of(&cluster.some_pod.metadata);
    move || {
        cluster.state.set_pod(&key, None);
        cluster.state.set_pod(&key, Some(&cluster.some_pod));
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut small = cluster(1_000);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default().trim();
    println!("Resident with 1,000 nodes and {} pods: {resident}", small.state.pods().count());
    let mut large = cluster(10_000);
    let row = |work: &str, [small, large]: [Duration; 2]| {
        let growth = large.div_duration_f64(small);
        println!("{work:<40}{small:>14.2?}{large:>14.2?}{growth:>8.1}");
        growth
    };
    println!("{:<40}{:>14}{:>14}{:>8}", "Median, with 8 GPUs a node", "1,000 nodes", "10,000 nodes", "ratio");
    let mut met = true;
    let ((few, small_look), (many, large_look)) = (queue(&mut small)?, queue(&mut large)?);
    row("a pass over 100 waiting workloads (once)", [small_look, large_look]);
    row("a search for pods to move (once)", [defrag_search(&mut small)?, defrag_search(&mut large)?]);
    for (name, fields, (few, many)) in [
        ("Pack", json!({}), Default::default()),
        ("Spread, gpuModels", json!({"placement": "Spread", "gpuModels": ["A100", "H100"]}), Default::default()),
        ("behind 100 waiting", json!({}), (few, many)),
    ] {
        let pod = join(pod("new", &[(MEMORY_RESOURCE, 8)]), "share-10", fields);
        let times = medians([answering(&small, few, &pod)?, answering(&large, many, &pod)?])?;
        let growth = row(&format!("filter + prioritize: {name}"), times);
        met &= times[0] <= TARGET && growth <= MOST_GROWTH;
    }
    met &= row("a pod leaves and comes", medians([changing(&mut small), changing(&mut large)])?) <= 3.0;
    ensure!(met, "a target was missed: {TARGET:?} for 1,000 nodes, a ratio of {MOST_GROWTH}, and 3 for a pod's change");
    Ok(())
}
