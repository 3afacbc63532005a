//! Times filter and prioritize, from the request's JSON to the answer's, and the ledger's work for one pod's change.
//! It fails if a target is missed.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use gpushare_api::names::MEMORY_RESOURCE;
use gpushare_operator::{
    placement::{
        ledger::Ledger,
        preemption::Budgets,
        verbs::{self, Question},
        waiting::Waiting,
    },
    watch::Key,
};
use k8s_openapi::api::core::v1::Pod;
use placement_trials::objects::{bind, join, node, pod, start, with_priority};
use serde_json::json;

const TARGET: Duration = Duration::from_millis(5);
/// For ten times the nodes: ten times, and some for a ledger that has outgrown the processor's cache.
const MOST_GROWTH: f64 = 13.0;
const ROUNDS: usize = 101;

struct Cluster {
    ledger: Ledger,
    nodes: Vec<String>,
    some_pod: Pod,
}

/// Nodes of 8 GPUs with up to four pods on each. Every node has room for 8 GiB.
fn cluster(nodes: usize) -> Cluster {
    let (mut ledger, mut rng, mut some_pod) = (Ledger::default(), Rng::with_seed(1), Pod::default());
    let nodes: Vec<_> = (0..nodes).map(|index| format!("gpu-pool-{index}.region.compute.internal")).collect();
    for name in &nodes {
        let (node, gpu_node) = node(name, &[("NVIDIA H100 80GB HBM3", 78); 8]);
        ledger.set_node(name, Some(&node));
        ledger.set_gpu_node(name, Some(&gpu_node));
        for gpu in 0..8 {
            for seat in 0..rng.u32(0..=4) {
                let pod = pod(&format!("{name}-{gpu}-{seat}"), &[(MEMORY_RESOURCE, rng.u32(1..=17))]);
                some_pod = join(pod, &format!("share-{}", rng.u32(0..100)), json!({}));
                bind(&mut some_pod, name, &format!("{name}-{gpu}"));
                start(&mut some_pod);
                ledger.set_pod(&Key::of(&some_pod.metadata), Some(&some_pod));
            }
        }
    }
    Cluster { ledger, nodes, some_pod }
}

/// The two take turns, so that both meet the same machine, and neither finds its ledger still in the processor's cache.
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

/// A hundred workloads of high priority that no node has room for, and the time for one look at them all.
fn queue(cluster: &mut Cluster) -> Result<(Waiting, Duration)> {
    let mut waiting = Waiting::default();
    for number in 0..100 {
        let name = format!("waiting-{number}");
        let mut pod = with_priority(join(pod(&name, &[(MEMORY_RESOURCE, 78); 2]), &name, json!({})), 10);
        pod.spec.get_or_insert_default().preemption_policy = Some("Never".into());
        cluster.ledger.set_pod(&Key::of(&pod.metadata), Some(&pod));
        let question = Question { pod, node_names: cluster.nodes.clone() };
        verbs::filter(&cluster.ledger, &mut waiting, question, Instant::now());
    }
    ensure!(waiting.count() == 100, "a pod that fits nowhere was not refused");
    let started = Instant::now();
    waiting.steps(&mut cluster.ledger, &Budgets::default(), started);
    Ok((waiting, started.elapsed()))
}

fn answering(cluster: &Cluster, mut waiting: Waiting, pod: &Pod) -> Result<impl FnMut() -> Result<()>> {
    let request = serde_json::to_vec(&Question { pod: pod.clone(), node_names: cluster.nodes.clone() })?;
    Ok(move || {
        let filtered = verbs::filter(&cluster.ledger, &mut waiting, serde_json::from_slice(&request)?, Instant::now());
        ensure!(filtered.node_names.len() == cluster.nodes.len(), "a node with room was refused");
        let scores = verbs::prioritize(&cluster.ledger, serde_json::from_slice(&request)?);
        black_box((serde_json::to_vec(&filtered)?, serde_json::to_vec(&scores)?));
        Ok(())
    })
}

fn changing(cluster: &mut Cluster) -> impl FnMut() -> Result<()> {
    let key = Key::of(&cluster.some_pod.metadata);
    move || {
        cluster.ledger.set_pod(&key, None);
        cluster.ledger.set_pod(&key, Some(&cluster.some_pod));
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut small = cluster(1_000);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default().trim();
    println!("Resident with 1,000 nodes and {} pods: {resident}", small.ledger.guests().count());
    let mut large = cluster(10_000);
    let row = |work: &str, [small, large]: [Duration; 2]| {
        let growth = large.div_duration_f64(small);
        println!("{work:<40}{small:>14.2?}{large:>14.2?}{growth:>8.1}");
        growth
    };
    println!("{:<40}{:>14}{:>14}{:>8}", "Median, with 8 GPUs a node", "1,000 nodes", "10,000 nodes", "ratio");
    let mut met = true;
    let ((few, small_look), (many, large_look)) = (queue(&mut small)?, queue(&mut large)?);
    row("a look at 100 waiting workloads (once)", [small_look, large_look]);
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
