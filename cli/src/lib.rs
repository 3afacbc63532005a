//! `kubectl gpushare`. It parses the command line (`arguments`), and reads what its user may from the API server
//! (`cluster`). `top` and `doctor` turn that into a report with pure functions, and `terminal` prints it. Those two
//! change nothing in the cluster. `gpu` has the commands that cordon, drain or reserve one GPU, and `defrag`
//! moves pods to make room for a waiting one.

#![forbid(unsafe_code)]

mod arguments;
mod cluster;
mod complete;
mod defrag;
mod doctor;
mod eviction;
mod gpu;
pub mod machine;
mod out_of_memory;
mod pods;
mod terminal;
mod top;

use std::{env, path::Path, process::ExitCode};

use clap::{CommandFactory, Parser};

pub use crate::terminal::explain;
use crate::{
    arguments::{Arguments, Command},
    cluster::Cluster,
    gpu::Change,
};

pub async fn run() -> anyhow::Result<ExitCode> {
    let mut words = env::args_os().map(|word| word.to_string_lossy().into_owned());
    if words.next().is_some_and(|name| Path::new(&name).file_stem().is_some_and(|name| name == complete::PROGRAM)) {
        terminal::print(&complete::for_kubectl(words.collect()).await)?;
        return Ok(ExitCode::SUCCESS);
    }
    let Arguments { command, output, connection } = Arguments::parse();
    match command {
        Command::Top(options) => top::run(&Cluster::connect(connection).await?, &options, output).await?,
        Command::Doctor(options) => return doctor::run(&Cluster::connect(connection).await?, &options, output).await,
        Command::Cordon(gpu) => gpu::set(&Cluster::connect(connection).await?, &gpu, &Change::Cordon, output).await?,
        Command::Uncordon(gpu) => {
            gpu::set(&Cluster::connect(connection).await?, &gpu, &Change::Uncordon, output).await?
        }
        Command::Drain(options) => {
            gpu::drain(&Cluster::connect(connection.without_retries()).await?, &options, output).await?
        }
        Command::Reserve(options) => gpu::reserve(&Cluster::connect(connection).await?, &options, output).await?,
        Command::Unreserve(gpu) => {
            gpu::set(&Cluster::connect(connection).await?, &gpu, &Change::Unreserve, output).await?
        }
        Command::Defrag(options) => return defrag::run(connection, &options, output).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "kubectl-gpushare", &mut script);
            // For bash, clap_complete takes the hyphen in our name for a subcommand in half of the places.
            terminal::print(&String::from_utf8(script)?.replace("kubectl__subcmd__gpushare", "kubectl__gpushare"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
