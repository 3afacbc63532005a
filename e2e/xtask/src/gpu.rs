//! `cargo xtask gpu`: the scenarios of `e2e/gpu`, on the machine's own GPU.

use std::{
    env, fs,
    path::{self, PathBuf},
};

use anyhow::{Result, ensure};

use crate::{
    artifacts::Artifacts,
    bundle, cluster,
    release::wheel,
    scenarios,
    shell::{Run, cmd, interrupted, progress, timeout_setting},
    workspace::Workspace,
};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the files and tests that have one of these in their names
    filters: Vec<String>,
    /// The folder for figures.json and the logs [default: target/gpu]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The Python that has pytest and PyTorch; pods run it too, so it must lie under /usr or /opt
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Rehearse against the simulated driver
    #[arg(long)]
    simulated: bool,
    /// Run nothing, but write a bundle for a machine that has no network and no cargo
    #[arg(long, value_name = "DIR", conflicts_with_all = ["filters", "out", "simulated"])]
    pack: Option<PathBuf>,
    /// Use optimised programs
    #[arg(long)]
    release: bool,
    /// Flags for pytest
    #[arg(last = true)]
    pytest_flags: Vec<String>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<u8> {
    if let Some(folder) = &options.pack {
        return bundle::pack(workspace, options.release, &path::absolute(folder)?).map(|()| 0);
    }
    cluster::check_machine()?;
    ensure!(
        options.simulated || cluster::machine_has_gpu(),
        "this machine has no NVIDIA GPU: --pack makes a bundle for one that has, and --simulated rehearses"
    );
    let out = options.out.as_ref().map_or(Ok(workspace.target.join("gpu")), path::absolute)?;
    fs::create_dir_all(&out)?;
    env::set_current_dir(&workspace.root)?;
    // SAFETY: no other thread has been started yet.
    unsafe {
        env::set_var("GPUSHARE_OUT", &out);
        // GPU machines are fast and expensive, so a failing test should give up sooner.
        env::set_var("GPUSHARE_TIMEOUT", timeout_setting().unwrap_or("90".into()));
    }

    let groups = scenarios::groups(&options.python, "e2e/gpu", &options.filters)?;
    ensure!(!groups.is_empty(), "nothing in e2e/gpu has {} in its name", options.filters.join(" or "));
    let (artifacts, _temp_dir) = Artifacts::prepare(workspace, options.release)?;
    let (logs, built_wheel) = (tempfile::tempdir()?, tempfile::tempdir()?);
    if workspace.bundle.is_none() {
        wheel::write_into(workspace, &artifacts.programs, built_wheel.path())?;
    }
    let wheels = format!("GPUSHARE_WHEELS={}", workspace.bundle.as_deref().unwrap_or(built_wheel.path()).display());
    let mut worst = 0;
    for (index, group) in groups.iter().enumerate().take_while(|_| !interrupted()) {
        let mut cluster = group.cluster(&options.python, &options.pytest_flags);
        cluster.command.splice(..0, ["env".into(), wheels.clone()]);
        cluster.real = !options.simulated;
        cluster.logs = Some(logs.path().join(format!("cluster-{}", index + 1)));
        worst = worst.max(cluster::run(&artifacts, cluster, None)?);
        cmd!("tar", "-czf", out.join("logs.tar.gz"), "-C", logs.path(), ".").read()?;
    }
    progress(format!("Figures and logs are in {}", out.display()));
    Ok(worst)
}
