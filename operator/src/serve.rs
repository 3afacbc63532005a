//! `gpushare-operator serve`: starts the webhook, the watches and the controllers, and shuts them down in order.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures::FutureExt;
use kube::{Client, Config};
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tracing::info;

use crate::{
    OPERATOR,
    admission::Settings,
    controllers::{Controllers, Indexes, node::NodeSettings},
    leader_election::LeaderElection,
    metrics, process, uninstall_check,
    webhook::{self, CertificateRotation, NamespaceCache, OfferedResources, Reviewer, TlsServer},
};

/// How long a stopping replica goes on answering, while the API servers learn that it has left the Service.
const DRAIN_PERIOD: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// The name of the pod that this runs in.
    #[arg(long, env = "POD_NAME")]
    pod_name: String,
    /// What admission adds to pods, as JSON.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Settings>(text).map(Box::new))]
    admission: Box<Settings>,
    /// How long each of the webhook's certificates and CAs is valid.
    #[arg(long, value_parser = clap::value_parser!(u32).range(12..))]
    certificate_lifetime_seconds: u32,
    #[command(flatten)]
    nodes: NodeSettings,
    /// The scheduler's setting of this name, which limits the room that an isolated share's status shows.
    #[arg(long)]
    max_isolated_gpus: Option<u32>,
    /// The port that the API server calls.
    #[arg(long, default_value_t = 10250)]
    webhook_port: u16,
    /// The port for /metrics, /healthz and /readyz.
    #[arg(long, default_value_t = 8080)]
    metrics_port: u16,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let config = Config::infer().await.context("find the API server")?;
    let client = Client::try_from(config.clone()).context("set up the client for the API server")?;
    let mut registry = Registry::with_prefix("gpushare");
    let namespaces = Arc::new(NamespaceCache::new(&client));
    let indexes = Indexes::new(
        client.default_namespace(),
        &options.admission.whole_gpu_resource,
        options.nodes,
        options.max_isolated_gpus,
    );
    let (serving, certificate) = watch::channel(None);
    let (drain, draining) = watch::channel(false);

    let lifetime = Duration::from_secs(options.certificate_lifetime_seconds.into());
    let rotation = CertificateRotation::new(&client, &options.pod_name, lifetime, &mut registry);
    let resources = Arc::new(OfferedResources::default());
    let reviewer = Reviewer {
        settings: *options.admission,
        namespaces: namespaces.clone(),
        resources: resources.clone(),
        indexes: indexes.clone(),
    };
    let routes = webhook::routes(reviewer, &mut registry);
    let listener = process::listen(options.webhook_port).await?;
    let server = TlsServer { listener, certificate: certificate.clone(), draining };
    let mut no_retries = config.clone();
    no_retries.default_retry = false;
    let controllers = Controllers::new(&client, no_retries.try_into()?, &indexes, &mut registry);
    let leading = Gauge::default();
    registry.register("operator_leading", "1 on the replica that runs the controllers", leading.clone());
    let is_ready = {
        let (namespaces, indexes) = (namespaces.clone(), indexes.clone());
        move || certificate.borrow().is_some() && namespaces.is_synced() && indexes.is_synced()
    };

    tokio::spawn(uninstall_check::create(client.clone()));
    let mut tasks = JoinSet::new();
    tasks.spawn(metrics::serve(options.metrics_port, registry, is_ready));
    tasks.spawn(rotation.run(serving));
    tasks.spawn(server.serve(routes).map(Ok));
    tasks.spawn(namespaces.follow().map(Ok));
    tasks.spawn(resources.follow(client.clone()).map(Ok));
    tasks.spawn(indexes.clone().follow(client.clone()).map(Ok));
    let mut election = LeaderElection::new(config, OPERATOR, &options.pod_name)?;
    tokio::select! {
        Some(ended) = tasks.join_next() => return ended?,
        () = reconcile_while_leading(&mut election, &indexes, &controllers, &leading) => {}
        stop = process::stop_requested() => stop?,
    }
    info!("stopping");
    drain.send_replace(true);
    tokio::join!(election.release(), sleep(DRAIN_PERIOD));
    Ok(())
}

/// Runs the controllers whenever this replica is the leader. It never returns.
async fn reconcile_while_leading(
    election: &mut LeaderElection,
    indexes: &Indexes,
    controllers: &Controllers,
    leading: &Gauge,
) {
    indexes.wait_until_synced().await;
    loop {
        let work = async {
            leading.set(1);
            controllers.run().await;
        };
        election.lead(work).await;
        leading.set(0);
    }
}
