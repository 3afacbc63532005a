//! The program `gpushare-plugin`. `run` is the device plugin, and `check` is its child process for a health check.

use std::process::ExitCode;

use clap::Parser;
use gpushare_device_plugin::{config::Config, run::run};
use gpushare_node::health_check;

/// Offers a node's NVIDIA GPUs to the kubelet, whole and in shares.
#[derive(Parser)]
#[command(version)]
enum Arguments {
    /// Runs the device plugin.
    Run(Box<Config>),
    /// Runs one kernel, through the MPS daemon that CUDA_MPS_PIPE_DIRECTORY names if it is set, and checks its answer.
    Check,
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse() {
        Arguments::Check => health_check::run_kernel(),
        Arguments::Run(config) => {
            tracing_subscriber::fmt().with_target(false).init();
            run(*config)
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
