//! `cargo xtask test`: the quick checks first, then the suites side by side, since they mostly wait.

use std::{
    fs::{self, File},
    num::NonZeroUsize,
    path::Path,
    process::Command,
    sync::Mutex,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::{
    artifacts::Artifacts,
    cluster, crds, dependencies, kit, reference,
    scenarios::{self, selects},
    shell::{Run, cmd, interrupted, progress},
    upgrade,
    versions::Versions,
    workspace::Workspace,
};

#[derive(clap::Args)]
pub struct Options {
    /// Run only what has one of these in its name: `lint`, `rust`, `spawn-safe`, `workstation`, `conformance`, or a
    /// scenario's file or test
    ///
    /// Two run only when they are named. `upgrade` upgrades a running release 0.1 to this checkout, and rolls back.
    /// `cargo-install` installs `gpushare` from the last commit, and runs the suite `workstation` with it.
    filters: Vec<String>,
    /// How many suites and clusters run at once [default: one more than the CPUs, up to 6]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    versions: Versions,
    /// Flags for pytest
    #[arg(last = true)]
    pytest_flags: Vec<String>,
}

const ONLY_BY_NAME: [&str; 2] = ["upgrade", "cargo-install"];

enum Suite {
    Command(Command),
    Cluster(Box<Artifacts>, cluster::Options),
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<u8> {
    let began = Instant::now();
    cluster::check_machine()?;
    std::env::set_current_dir(&workspace.root)?;
    let (artifacts, _temp_dir) = thread::scope(|scope| {
        // These only download ahead, during the build. A failure is reported later, where the files are needed.
        scope.spawn(|| kit::prometheus(workspace).ok());
        scope.spawn(|| kit::old_mps(workspace).ok());
        if selects(&options.filters, "spawn-safe") {
            scope.spawn(|| kit::pythons(workspace, &kit::TESTED_PYTHONS).ok());
            scope.spawn(|| kit::engines(workspace).ok());
        }
        Artifacts::prepare_for(workspace, false, options.versions)
    })?;
    let tools = workspace.python_tools()?;
    let linted = selects(&options.filters, "lint");
    let mut failed = if linted { lint(workspace, &artifacts, &tools) } else { Vec::new() };

    let suites = suites(workspace, &artifacts, &tools.join("python"), options)?;
    ensure!(linted || !suites.is_empty(), "nothing has {} in its name", options.filters.join(" or "));
    let jobs = options.jobs.map_or((thread::available_parallelism()?.get() + 1).min(6), NonZeroUsize::get);
    failed.extend(run_all(suites, jobs));

    ensure!(!interrupted(), "interrupted");
    ensure!(failed.is_empty(), "these failed:\n  {}", failed.join("\n  "));
    progress(format!("All passed, in {} s", began.elapsed().as_secs()));
    Ok(0)
}

/// Returns the checks that failed.
fn lint(workspace: &Workspace, artifacts: &Artifacts, tools: &Path) -> Vec<String> {
    let checks: [(&str, &dyn Fn() -> Result<()>); 10] = [
        ("cargo fmt", &|| workspace.cargo().args(["fmt", "--all", "--check"]).show()),
        ("ruff format", &|| cmd!(tools.join("ruff"), "format", "--check").show()),
        ("ruff check", &|| cmd!(tools.join("ruff"), "check").show()),
        ("mypy", &|| cmd!(tools.join("mypy")).show()),
        ("crds", &|| crds::run(workspace, true)),
        ("reference", &|| reference::run(workspace, true)),
        ("helm lint", &|| cmd!(artifacts.tool("helm"), "lint", "--strict", artifacts.chart).show()),
        ("dependencies", &|| dependencies::check(workspace)),
        ("licences", &|| dependencies::check_licences(workspace)),
        ("clippy", &|| workspace.cargo().args(["clippy", "--workspace", "--all-targets", "--", "-Dwarnings"]).show()),
    ];
    let failed = checks.into_iter().filter(|(name, check)| {
        progress(format!("Checking: {name}"));
        check().inspect_err(|error| eprintln!("{error:#}")).is_err()
    });
    failed.map(|(name, _)| name.to_owned()).collect()
}

fn suites(
    workspace: &Workspace,
    artifacts: &Artifacts,
    python: &Path,
    options: &Options,
) -> Result<Vec<(String, Suite)>> {
    // `upgrade` names a suite. As a filter it would also select every scenario that mentions an upgrade.
    let (named, filters): (Vec<_>, Vec<_>) =
        options.filters.iter().cloned().partition(|name| ONLY_BY_NAME.contains(&name.as_str()));
    let only_named = !named.is_empty() && filters.is_empty();
    let groups = if only_named { Vec::new() } else { scenarios::groups(python, "e2e/scenarios", &filters)? };
    let prometheus = format!("GPUSHARE_PROMETHEUS={}", kit::prometheus(workspace)?.display());
    let crane = format!("GPUSHARE_CRANE={}", kit::program(workspace, kit::CRANE)?.display());
    let old_mps = format!("GPUSHARE_OLD_MPS={}", kit::old_mps(workspace)?.display());
    let clusters = groups.iter().map(|group| {
        let mut cluster = group.cluster(python, &options.pytest_flags);
        cluster.command.splice(..0, ["env".into(), prometheus.clone(), crane.clone(), old_mps.clone()]);
        let artifacts = match group.versions.or(options.versions) {
            same if same == options.versions => artifacts.clone(),
            other => artifacts.with_versions(workspace, other)?,
        };
        Ok((group.name(), Suite::Cluster(artifacts.into(), cluster)))
    });
    let clusters = clusters.collect::<Result<Vec<_>>>()?;
    let mut suites = Vec::new();
    if selects(&options.filters, "rust") {
        progress("Building the Rust tests");
        workspace.cargo().args(["test", "--workspace", "--no-run"]).show()?;
        let mut tests = workspace.cargo();
        // Tests of the chart render it with Helm.
        let path = std::env::var("PATH")?;
        tests.env("PATH", format!("{}:{path}", artifacts.kit.join("bin").display()));
        tests.args(["test", "--workspace", "--no-fail-fast"]);
        suites.push(("rust".into(), Suite::Command(tests)));
    }
    for (name, folder, gpus) in [
        ("spawn-safe", "spawn-safe/tests", "16"),
        ("workstation", "e2e/workstation", "2x16"),
        ("conformance", "e2e/conformance", "2x16"),
    ] {
        if selects(&options.filters, name) {
            let python = if name == "spawn-safe" { &kit::python_with_libraries(workspace)? } else { python };
            let mut pytest = cmd!("e2e/simulated-driver/with-gpus", "--gpus", gpus, python, "-m", "pytest", folder);
            pytest.args(&options.pytest_flags).env("SIMULATED_GPU", artifacts.programs.join("simulated-gpu"));
            pytest.env("GPUSHARE", artifacts.programs.join("gpushare"));
            if name == "spawn-safe" {
                pytest.env("GPUSHARE_TEST_OLD_GLIBC", kit::old_glibc(workspace)?);
                pytest.env("GPUSHARE_TEST_ENGINES", kit::engines(workspace)?).env(
                    "GPUSHARE_TEST_PYTHONS",
                    std::env::join_paths(kit::pythons(workspace, &kit::TESTED_PYTHONS)?)?,
                );
            }
            suites.push((name.into(), Suite::Command(pytest)));
        }
    }
    if named.iter().any(|name| name == "cargo-install") {
        let mut install = cmd!("e2e/workstation/cargo-install", python);
        install.env("SIMULATED_GPU", artifacts.programs.join("simulated-gpu"));
        suites.push(("cargo-install".into(), Suite::Command(install)));
    }
    if named.iter().any(|name| name == "upgrade") {
        let cluster = upgrade::cluster(workspace, python, &options.pytest_flags)?;
        suites.push(("upgrade".into(), Suite::Cluster(artifacts.clone().into(), cluster)));
    }
    // The shortest clusters are last, so that all jobs end together.
    suites.extend(clusters);
    Ok(suites)
}

/// Returns the suites that failed. Each one's output is printed whole when it ends, unless they run one at a time.
fn run_all(suites: Vec<(String, Suite)>, jobs: usize) -> Vec<String> {
    let jobs = jobs.min(suites.len());
    let (queue, failed) = (Mutex::new(suites.into_iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next().filter(|_| !interrupted());
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some((name, suite)) = next() {
                    progress(format!("Started: {name}"));
                    let began = Instant::now();
                    let result = if jobs == 1 { run_one(suite, None) } else { run_captured(suite) };
                    match result {
                        Ok(()) => progress(format!("Passed in {} s: {name}", began.elapsed().as_secs())),
                        Err(error) => {
                            progress(format!("FAILED: {name}: {error:#}"));
                            failed.lock().unwrap().push(name);
                        }
                    }
                }
            });
        }
    });
    failed.into_inner().unwrap()
}

fn run_captured(suite: Suite) -> Result<()> {
    let log = tempfile::NamedTempFile::new()?;
    let result = run_one(suite, Some(File::options().append(true).open(&log)?));
    print!("{}", String::from_utf8_lossy(&fs::read(&log)?));
    result
}

fn run_one(suite: Suite, output: Option<File>) -> Result<()> {
    let passed = match suite {
        Suite::Cluster(artifacts, options) => cluster::run(&artifacts, options, output)? == 0,
        Suite::Command(mut command) => {
            if let Some(output) = output {
                command.stdout(output.try_clone()?).stderr(output);
            }
            command.status()?.success()
        }
    };
    ensure!(passed, "see above");
    Ok(())
}
