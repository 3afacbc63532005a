//! The program `gpushare-keeper`, which runs a node's MPS daemons.

use clap::Parser;
use gpushare_node::{driver::DriverSearch, keeper, state_dir::StateDir};

/// Keeps one MPS daemon running for each GPU, and keeps a client that is killed from breaking the others.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    driver_search: DriverSearch,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_target(false).init();
    keeper::run(arguments.state_dir, arguments.driver_search)
}
