//! `gpushare-operator placement`: an extender that chooses each pod's GPU for an unmodified kube-scheduler, which knows
//! only a node's total.
//!
//! It watches pods, Nodes, GpuNodes, Namespaces, quotas and disruption budgets, answers the scheduler's HTTP requests,
//! and writes the Binding that gives each pod its node and its GPUs. The modules, in the order that a pod meets them:
//!
//! 1. [`cache`] feeds the watches into the [`cluster`] state of `gpushare_placement`, which decides where a pod fits.
//! 2. `server` takes *filter* and *prioritize*, and [`extender`] answers them from that state.
//! 3. A pod that fits nowhere enters the [`queue`]. `requeue` makes the scheduler retry it once there is room, or
//!    evicts the victims that [`preemption`] chooses. `advisor` finds the pods whose move would make room, for its reason.
//! 4. [`bind`] reserves the GPUs and writes the Binding, in the order that `bind_lease` sets among replicas.
//!
//! Only `cache`, `server`, `requeue` and [`api_server`] touch the network.

pub mod advisor;
pub mod api_server;
pub mod bind;
mod bind_lease;
pub mod cache;
pub mod extender;
mod metrics;
pub mod queue;
mod requeue;
mod server;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Context;
pub use gpushare_placement::{
    cluster, defrag, fit_error, gpu_capacity, node_capacity, node_info, pod_info, preemption, request,
};
use kube::{Client, Config};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use self::{api_server::ApiServer, bind::Binder, cache::Cache, cluster::ClusterState, metrics::Metrics};
use crate::process;

#[derive(clap::Args)]
pub struct Options {
    /// The port for the scheduler. It is on loopback, so that no other pod can call bind.
    #[arg(long, default_value_t = 8888)]
    port: u16,
    /// The port for /metrics, /healthz and /readyz.
    #[arg(long, default_value_t = 8080)]
    metrics_port: u16,
    #[command(flatten)]
    settings: cluster::PlacementSettings,
}

/// It needs no graceful shutdown: no step leaves anything that the next process must repair.
pub async fn run(options: Options) -> anyhow::Result<()> {
    // The client must not retry. A failed write is decided again, and an eviction that a budget refused stays refused.
    let mut config = Config::infer().await.context("find the API server")?;
    config.default_retry = false;
    let client = Client::try_from(config).context("set up the client for the API server")?;
    let api = ApiServer::new(client.clone());
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await;
    let listener = listener.with_context(|| format!("listen on port {}", options.port))?;
    let cache = Arc::new(Cache::new(ClusterState::new(options.settings)));
    let mut registry = Registry::with_prefix("gpushare_placement");
    let metrics = Metrics::register(&mut registry);
    let routes = server::routes(cache.clone(), Binder::new(api.clone(), cache.clone()), metrics.clone(), &mut registry);
    let is_ready = {
        let cache = cache.clone();
        move || cache.read().is_synced()
    };
    tokio::select! {
        () = cache.follow(&client) => anyhow::bail!("the watches stopped"),
        () = requeue::run(&api, &cache, &metrics) => anyhow::bail!("requeueing stopped"),
        result = axum::serve(listener, routes) => result.context("serve the scheduler"),
        result = crate::metrics::serve(options.metrics_port, registry, is_ready) => result,
        result = process::stop_requested() => result,
    }
}
