//! The program `gpushare-operator`, with the subcommands `serve`, `placement` and `clean-up`.

use clap::Parser;
use gpushare_operator::{clean_up, placement, serve};

/// Decides for the cluster: what GPU pods get, where they go, and what is reported of them.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Admits GPU pods, reports on GpuShares and looks after GPU nodes.
    Serve(serve::Options),
    /// Tells the kube-scheduler in the same pod which GPU has room for a pod.
    Placement(placement::Options),
    /// Removes what is left after the chart was uninstalled.
    CleanUp(clean_up::Options),
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_target(false).init();
    match Command::parse() {
        Command::Serve(options) => serve::run(options).await,
        Command::Placement(options) => placement::run(options).await,
        Command::CleanUp(options) => clean_up::run(options).await,
    }
}
