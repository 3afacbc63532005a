//! `cargo xtask bench`: the benchmarks of `e2e/bench`.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{
    artifacts::Artifacts,
    cluster, kit,
    shell::{Run, cmd, progress},
    spawn_safe,
    workspace::Workspace,
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Inference in pods on the machine's GPU, against time-slicing and NVIDIA's MPS policy
    Gpu,
    /// Pod start, admission, memory and scale, in the local cluster
    Control,
    /// The scheduler extender's answers, with thousands of nodes
    Placement,
    /// What spawn safety adds to a program's start, and to the time of CPU workers
    SpawnSafe,
    /// What `gpushare run` adds to a command's start
    Workstation,
}

#[derive(clap::Args)]
pub struct Options {
    /// [default: each that this machine can run]
    suite: Option<Suite>,
    /// Run only these parts of it, in this order; docs/performance.md lists them
    parts: Vec<String>,
    /// The folder for the results and the logs [default: target/bench]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Begin no measurement later than this after the cluster has started
    #[arg(long, value_name = "SECONDS")]
    within: Option<u32>,
    /// A value for the chart, as Helm takes it
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// For `gpu`, the Python that has PyTorch and torchvision; pods run it too, so it must lie under /usr or /opt
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Rehearse `gpu` on the CPU, against the simulated driver; it reports no speed
    #[arg(long)]
    simulated: bool,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<u8> {
    let out = options.out.as_ref().map_or(Ok(workspace.target.join("bench")), path::absolute)?;
    fs::create_dir_all(&out)?;
    let can_run_gpu = options.simulated || cluster::machine_has_gpu();
    let suites = match options.suite {
        Some(suite) => vec![suite],
        None if can_run_gpu => vec![Suite::Placement, Suite::SpawnSafe, Suite::Workstation, Suite::Control, Suite::Gpu],
        None => vec![Suite::Placement, Suite::SpawnSafe, Suite::Workstation, Suite::Control],
    };
    let mut worst = 0;
    for suite in suites {
        worst = worst.max(match suite {
            Suite::Gpu => {
                ensure!(can_run_gpu, "this machine has no NVIDIA GPU: `xtask gpu --pack` packs for one that has");
                // Workers that exit must release their MPS contexts soon, or the next round would run out of them.
                let set = vec!["keeper.holdSeconds=1".into()];
                let gpus = options.simulated.then(|| "80".into());
                let cluster = cluster::Options { real: !options.simulated, gpus, set, ..Default::default() };
                in_cluster(workspace, options, "sharing", cluster, &out)?
            }
            Suite::Control => {
                let cluster = cluster::Options { gpus: Some("8x80".into()), ..Default::default() };
                in_cluster(workspace, options, "control", cluster, &out)?
            }
            Suite::Placement => status(workspace.cargo().args(["bench", "--workspace", "--bench", "placement"])),
            Suite::Workstation => {
                let programs = workspace.build(true)?;
                let simulated =
                    (!cluster::machine_has_gpu()).then(|| workspace.root.join("e2e/simulated-driver/with-gpus"));
                let mut benchmark = cmd!("env");
                benchmark.args(simulated).arg(&options.python).arg(workspace.root.join("e2e/bench/workstation.py"));
                benchmark.arg(format!("--out={}", out.display())).env("GPUSHARE", programs.join("gpushare"));
                status(
                    benchmark
                        .env("SIMULATED_GPU", programs.join("simulated-gpu"))
                        .env("PYTHONPATH", workspace.root.join("e2e/scenarios")),
                )
            }
            Suite::SpawnSafe => {
                let folder = tempfile::tempdir()?;
                let programs = workspace.build(true)?;
                spawn_safe::lay_out(workspace, &programs, true, folder.path())?;
                let benchmark = workspace.root.join("spawn-safe/tests/startup_benchmark.py");
                let pythons = kit::pythons(workspace, &kit::ALL_PYTHONS)?;
                let library = folder.path().join(spawn_safe::PRELOAD);
                let start = status(cmd!(options.python, benchmark, library).args(pythons));
                let mut workers = if cluster::machine_has_gpu() {
                    cmd!(options.python)
                } else {
                    cmd!(workspace.root.join("e2e/simulated-driver/with-gpus"), kit::python_with_libraries(workspace)?)
                };
                workers.env("SIMULATED_GPU", programs.join("simulated-gpu"));
                workers.arg(workspace.root.join("spawn-safe/tests/workers_benchmark.py")).arg(library);
                start.max(status(workers.args(&options.parts)))
            }
        });
    }
    progress(format!("Results and logs are in {}", out.display()));
    Ok(worst)
}

/// A missed target does not keep the other suites from running.
fn status(benchmark: &mut Command) -> u8 {
    benchmark.show().inspect_err(|error| eprintln!("error: {error:#}")).is_err().into()
}

/// Runs a Python package of `e2e/bench` on the node of a fresh cluster.
fn in_cluster(
    workspace: &Workspace,
    options: &Options,
    package: &str,
    mut cluster: cluster::Options,
    out: &Path,
) -> Result<u8> {
    cluster::check_machine()?;
    let (artifacts, _temp_dir) = Artifacts::prepare(workspace, !options.simulated)?;
    let logs = tempfile::tempdir()?;
    let folders = env::join_paths(["e2e/bench", "e2e/scenarios"].map(|folder| workspace.root.join(folder)))?;
    let (folders, python) = (format!("PYTHONPATH={}", folders.display()), options.python.display().to_string());
    cluster.command = ["env", &folders, &python, "-um", package].map(String::from).into();
    cluster.command.push(format!("--out={}", out.display()));
    cluster.command.extend(options.within.map(|seconds| format!("--within={seconds}")));
    cluster.command.extend(options.parts.clone());
    cluster.set.extend(options.set.clone());
    cluster.logs = Some(logs.path().to_owned());
    let status = cluster::run(&artifacts, cluster, None);
    cmd!("tar", "-czf", out.join(format!("{package}-logs.tar.gz")), "-C", logs.path(), ".").read()?;
    status
}
