//! `cargo xtask`: builds, packages and tests gpushare. docs/testing.md is its manual.
//!
//! The same program also runs inside the local cluster, under the names `local-cluster` and `runc`.

mod archive;
mod artifacts;
mod bench;
mod bundle;
mod cache;
mod cluster;
mod crds;
mod debian;
mod dependencies;
mod gpu;
mod images;
mod kit;
mod reference;
mod release;
mod scenarios;
mod shell;
mod soak;
mod spawn_safe;
mod test;
mod upgrade;
mod versions;
mod workspace;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::{artifacts::Artifacts, versions::Versions, workspace::Workspace};

/// Builds, packages and tests gpushare.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start the local cluster, install the chart, and show pods sharing a GPU (the machine's own, if it has one)
    Demo,
    /// Run all that CI runs, or a part of it
    Test(test::Options),
    /// Run a command on the node of a fresh local cluster, with the chart installed
    Cluster {
        #[command(flatten)]
        options: cluster::Options,
        #[command(flatten)]
        versions: Versions,
        /// Use optimised programs
        #[arg(long)]
        release: bool,
    },
    /// Build the container image, as an archive to push
    Image {
        /// The name in the archive
        #[arg(long, default_value = concat!("gpushare:", env!("CARGO_PKG_VERSION")))]
        name: String,
        /// [default: target/gpushare-image.tar]
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Use unoptimised programs
        #[arg(long)]
        dev: bool,
    },
    /// Write all that a release needs into one folder
    Release(release::Options),
    /// Write crds/, and the chart's copy, from the Rust types
    Crds {
        /// Write nothing, and fail if they are out of date
        #[arg(long)]
        check: bool,
    },
    /// Write the tables of fields and values in docs/reference.md
    Reference,
    /// Run the scenarios that need a real GPU
    Gpu(gpu::Options),
    /// Run a benchmark, with optimised programs
    Bench(bench::Options),
    /// Start and delete pods and kill gpushare's own components at random, then look for leaked GPU memory, stuck pods
    /// and growth
    Soak(soak::Options),
}

fn main() -> ExitCode {
    let name = env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let result = match name.file_name().and_then(|name| name.to_str()) {
        Some(cluster::CONTROL) => cluster::control::main(),
        Some("runc") => cluster::runc::main(),
        _ => run(Task::parse()),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    }))
}

fn run(task: Task) -> Result<u8> {
    let start = env::var_os("CARGO_MANIFEST_DIR").map_or_else(env::current_dir, |dir| Ok(dir.into()))?;
    let workspace = Workspace::find(&start)?;
    remove_cargo_run_variables(&workspace)?;
    match task {
        Task::Demo => {
            let command = vec![workspace.root.join("e2e/demo/show").display().to_string()];
            run_cluster(
                &workspace,
                cluster::Options { real: cluster::machine_has_gpu(), command, ..Default::default() },
                false,
                Versions::default(),
            )
        }
        Task::Test(options) => test::run(&workspace, &options),
        Task::Cluster { options, versions, release } => run_cluster(&workspace, options, release, versions),
        Task::Image { name, output, dev } => write_image(&workspace, name, output, dev).map(|()| 0),
        Task::Release(options) => release::run(&workspace, &options).map(|()| 0),
        Task::Crds { check } => crds::run(&workspace, check).map(|()| 0),
        Task::Reference => reference::run(&workspace, false).map(|()| 0),
        Task::Gpu(options) => gpu::run(&workspace, &options),
        Task::Bench(options) => bench::run(&workspace, &options),
        Task::Soak(options) => {
            run_cluster(&workspace, options.cluster(&workspace)?, options.release, Versions::default())
        }
    }
}

fn run_cluster(workspace: &Workspace, options: cluster::Options, release: bool, versions: Versions) -> Result<u8> {
    cluster::check_machine()?;
    let (artifacts, _temp_dir) = Artifacts::prepare_for(workspace, release, versions)?;
    cluster::run(&artifacts, options, None)
}

fn write_image(workspace: &Workspace, name: String, output: Option<PathBuf>, dev: bool) -> Result<()> {
    let output = output.unwrap_or(workspace.target.join("gpushare-image.tar"));
    let layer = tempfile::tempdir()?;
    let image = images::product(workspace, name, &workspace.build(!dev)?, !dev, layer.path())?;
    archive::save(image, &output)?;
    println!("{}", output.display());
    Ok(())
}

/// Removes what `cargo run` added to the environment. Build scripts that watch those variables would run again
/// in every build that we start, and the library path would offer the simulated driver to every program.
fn remove_cargo_run_variables(workspace: &Workspace) -> Result<()> {
    let added = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let libraries = env::join_paths(env::split_paths(&libraries).filter(|dir| !dir.starts_with(&workspace.target)))?;
    // SAFETY: no other thread has been started yet.
    unsafe {
        env::vars_os().filter(|(name, _)| added(&name.to_string_lossy())).for_each(|(name, _)| env::remove_var(name));
        env::set_var("LD_LIBRARY_PATH", libraries);
    }
    Ok(())
}
