//! Serves Prometheus metrics. They are built from the state at each scrape, so a pod's series disappear with the pod.
//! The same port serves the readiness probe, and live figures for `kubectl gpushare top`.

use std::{fmt, sync::Arc};

use axum::{Json, Router, http::StatusCode, routing::get};
use gpushare_api::{
    net::all_interfaces,
    node::{GPUS_PATH, GpuNodeStatus, Health, KeptFor, Quarantine},
};
use gpushare_node::allocation::AllocationId;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, prometheus_text},
    metrics::MetricType::{self, Counter, Gauge},
    registry::Registry,
};
use tokio::{net::TcpListener, sync::watch};

use super::status;
use crate::state::{Plugin, State};

const MIB: f64 = (1 << 20) as f64;
const GIB: f64 = (1 << 30) as f64;

type Labels = Vec<(&'static str, String)>;

/// One subject's labels and, for each metric of its table, its value if it has one.
type Row<const N: usize> = (Labels, [Option<f64>; N]);
type Table<const N: usize> = [(&'static str, MetricType, &'static str); N];

const NODE: Table<2> = [
    ("gpushare_node_ready", Gauge, "1 if the node takes new GPU pods."),
    ("gpushare_node_kill_protection", Gauge, "1 if neighbours survive a killed pod."),
];
const GPU: Table<11> = [
    ("gpushare_gpu_healthy", Gauge, "1 if containers can start on the GPU."),
    ("gpushare_gpu_memory_capacity_bytes", Gauge, "All of the GPU's memory."),
    ("gpushare_gpu_memory_shareable_bytes", Gauge, "The memory that shares can have."),
    ("gpushare_gpu_memory_allocated_bytes", Gauge, "The shareable memory that containers hold."),
    ("gpushare_gpu_memory_used_bytes", Gauge, "The memory in use on the whole card."),
    ("gpushare_gpu_utilization_ratio", Gauge, "The part of the time in which any kernel ran on the card."),
    ("gpushare_gpu_mps_contexts", Gauge, "The tenants' MPS contexts, of 48 at most."),
    ("gpushare_gpu_faults", Counter, "Faults that broke tenants, and hardware failures."),
    ("gpushare_gpu_faults_repeat", Gauge, "1 if faults have repeated and their cause is not known yet."),
    ("gpushare_gpu_memory_external_bytes", Gauge, "The shareable memory lost to processes that have no share."),
    ("gpushare_gpu_cordoned", Gauge, "1 if the GPU is cordoned or being drained."),
];
const KEPT: Table<1> =
    [("gpushare_gpu_kept", Gauge, "1 for a GPU that is kept for one namespace or share, by Reservation or Isolation.")];
const CONTAINER: Table<10> = [
    ("gpushare_container_memory_used_bytes", Gauge, "The GPU memory in use by the container's processes."),
    ("gpushare_container_memory_peak_bytes", Gauge, "The most GPU memory that the container was seen to use."),
    ("gpushare_container_memory_limit_bytes", Gauge, "The container's share, or all of a whole GPU."),
    ("gpushare_container_compute_limit_ratio", Gauge, "The cap on each process's streaming multiprocessors."),
    ("gpushare_container_processes", Gauge, "The container's processes that have a CUDA context."),
    ("gpushare_container_processes_outside_mps", Gauge, "Those of a share container that do not go through MPS."),
    ("gpushare_container_memory_kills", Counter, "Processes ended for taking the container past its share."),
    ("gpushare_container_quarantined", Gauge, "1 if its pod, or one that it replaces, was shown to fault a GPU."),
    (
        "gpushare_container_gpu_busy_seconds",
        Counter,
        "The time in which a share container had kernels queued or running.",
    ),
    ("gpushare_container_unconfined_launches", Counter, "With computeBurst: launches that exceeded the compute limit."),
];

#[derive(Debug, Default)]
struct Scrape {
    node: Vec<Row<2>>,
    gpus: Vec<Row<11>>,
    kept: Vec<Row<1>>,
    containers: Vec<Row<10>>,
}

impl Scrape {
    fn of(node: &str, state: &State, status: &GpuNodeStatus) -> Self {
        let flag = |holds: bool| Some(f64::from(holds));
        let node_labels = vec![("node", node.to_owned())];
        let protected = status::protection(state).and_then(|verdict| flag(verdict.holds));
        let mut scrape =
            Self { node: vec![(node_labels.clone(), [flag(status.is_open()), protected])], ..Self::default() };
        for (gpu, monitored) in status.gpus.iter().zip(state.reported_gpus()) {
            let labels =
                [node_labels.clone(), vec![("gpu", gpu.uuid.clone()), ("gpu_index", gpu.index.to_string())]].concat();
            let capacity = gpu.memory_mib as f64 * MIB;
            let held_gib: u32 = gpu.tenants.iter().map(|tenant| tenant.limit_gib.unwrap_or(gpu.shareable_gib)).sum();
            let values = [
                flag(gpu.health == Health::Healthy),
                Some(capacity),
                Some(f64::from(gpu.shareable_gib) * GIB),
                Some(f64::from(held_gib.min(gpu.shareable_gib)) * GIB),
                Some(monitored.used_mib as f64 * MIB),
                monitored.utilization_percent.map(|percent| f64::from(percent) / 100.0),
                Some(gpu.contexts.into()),
                Some(monitored.faults as f64),
                flag(gpu.faults_repeat),
                Some(f64::from(gpu.external_gib) * GIB),
                flag(gpu.cordoned),
            ];
            if let Some(KeptFor { namespace, share, by }) = gpu.kept_for.clone() {
                let keeper =
                    vec![("namespace", namespace), ("share", share.unwrap_or_default()), ("by", format!("{by:?}"))];
                scrape.kept.push(([keeper, labels.clone()].concat(), [flag(true)]));
            }
            scrape.gpus.push(([labels.clone(), vec![("model", gpu.model.clone())]].concat(), values));

            for tenant in &gpu.tenants {
                let id = AllocationId { workload: tenant.pod_uid.clone(), container: tenant.container.clone() };
                let usage = monitored.usage.get(&id).copied().unwrap_or_default();
                let container_labels = vec![
                    ("namespace", tenant.namespace.clone()),
                    ("pod", tenant.pod.clone()),
                    ("container", tenant.container.clone()),
                    ("share", tenant.share.clone().unwrap_or_default()),
                ];
                let values = [
                    Some(usage.used_mib as f64 * MIB),
                    Some(usage.peak_mib.max(tenant.peak_mib) as f64 * MIB),
                    Some(tenant.limit_gib.map_or(capacity, |gib| f64::from(gib) * GIB)),
                    tenant.compute_limit_percent.map(|percent| f64::from(percent) / 100.0),
                    Some(usage.processes.into()),
                    Some(usage.outside_mps.into()),
                    Some(usage.kills as f64),
                    flag(tenant.quarantine == Some(Quarantine::Quarantined)),
                    usage.busy.map(|busy| busy.as_secs_f64()),
                    (tenant.compute_burst || usage.unconfined_launches > 0).then_some(usage.unconfined_launches as f64),
                ];
                scrape.containers.push(([container_labels, labels.clone()].concat(), values));
            }
        }
        scrape
    }

    fn text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

fn encode<const N: usize>(encoder: &mut DescriptorEncoder, table: Table<N>, rows: &[Row<N>]) -> fmt::Result {
    for (column, (name, kind, help)) in table.into_iter().enumerate() {
        let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in rows.iter().filter_map(|(labels, values)| Some((labels, values[column]?))) {
            let mut series = metric.encode_family(labels)?;
            match kind {
                Counter => series.encode_counter::<Labels, _, u64>(&value, None)?,
                _ => series.encode_gauge(&value)?,
            }
        }
    }
    Ok(())
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        encode(&mut encoder, NODE, &self.node)?;
        encode(&mut encoder, GPU, &self.gpus)?;
        encode(&mut encoder, KEPT, &self.kept)?;
        encode(&mut encoder, CONTAINER, &self.containers)
    }
}

pub async fn serve(plugin: Arc<Plugin>, stored: watch::Receiver<GpuNodeStatus>) -> anyhow::Result<()> {
    let listener = TcpListener::bind(&all_interfaces(plugin.config.metrics_port)[..]).await?;
    // A GPU's later trouble leaves the pod ready: this is for rollouts, which must stop at a plugin that never serves.
    let state = plugin.state.subscribe();
    let readiness =
        async move || if state.borrow().has_served { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let live = (plugin.clone(), stored.clone());
    let gpus = move || {
        let (plugin, stored) = &live;
        let default_percent = plugin.config.default_compute_limit_percent;
        let status = status::build(&plugin.state.borrow(), default_percent, &stored.borrow(), Timestamp::now());
        std::future::ready(Json(status.gpus))
    };
    let scrape = move || {
        let (state, config) = (plugin.state.borrow(), &plugin.config);
        let status = status::build(&state, config.default_compute_limit_percent, &stored.borrow(), Timestamp::now());
        let text = Scrape::of(&config.node_name, &state, &status).text();
        let typed = text.map(|text| ([("content-type", "text/plain; version=0.0.4; charset=utf-8")], text));
        std::future::ready(typed.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR))
    };
    let routes = Router::new().route("/metrics", get(scrape)).route("/readyz", get(readiness));
    Ok(axum::serve(listener, routes.route(GPUS_PATH, get(gpus))).await?)
}

#[cfg(test)]
mod tests {
    use gpushare_node::monitor::ContainerUsage;

    use super::*;
    use crate::{
        fixtures::{allocation, serving},
        state::ContainerAllocation,
    };

    #[test]
    fn a_container_has_its_own_figure_and_its_labels_stay_text() {
        let tenant = ContainerAllocation { share: Some("a\"} 1\nb".into()), ..allocation("a", Some(4)) };
        let mut state = serving(1, vec![tenant.clone()]);
        let gpu = state.gpus.get_mut(&0).unwrap();
        gpu.used_mib = 9000;
        gpu.usage.insert(tenant.id(), ContainerUsage { used_mib: 1, kills: 2, ..ContainerUsage::default() });
        let status = status::build(&state, 50, &GpuNodeStatus::default(), Timestamp::UNIX_EPOCH);
        let text = Scrape::of("n", &state, &status).text().unwrap();
        let labels =
            r#"{namespace="team",pod="a",container="model",share="a\"} 1\nb",node="n",gpu="GPU-0",gpu_index="0"}"#;
        assert!(text.contains(&format!("gpushare_container_memory_used_bytes{labels} 1048576")), "{text}");
        assert!(text.contains(&format!("gpushare_container_memory_kills_total{labels} 2")), "{text}");
    }
}
