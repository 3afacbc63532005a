//! `cargo xtask release`: one folder with all that is handed to users. docs/releasing.md lists its files.
//!
//! This file writes the image and the chart's forms, [`cli`] the kubectl plugin, [`wheel`] the program for
//! workstations, and [`sbom`] the bill of materials. [`crates`] finds the libraries in the programs, for that and for
//! their licence notices.

mod cli;
mod crates;
mod sbom;
pub mod wheel;

use std::{
    fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::crates::Crates;
use crate::{
    archive::{self, Image},
    images, kit,
    shell::{Run, cmd, copy, progress, write},
    spawn_safe,
    versions::Versions,
    workspace::Workspace,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NOTICES: &str = "third-party-licenses.txt";
/// The manual, and the files that it tells users to load.
const MANUAL: [&str; 7] = [
    "README.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "docs",
    "examples",
    "charts/gpushare/files/alerts.yaml",
    "charts/gpushare/files/dashboard.json",
];

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write, which must be new or empty [default: target/dist, which is replaced]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Where the image will be pushed, with no tag. It becomes the default of the chart and the manifests.
    #[arg(long, default_value = "gpushare")]
    repository: String,
    /// Where the folder's files will be published, for the krew manifest
    #[arg(long, value_name = "URL")]
    download_url: Option<String>,
    /// Where the sources are published, for the image's labels and the krew manifest
    #[arg(long, value_name = "URL")]
    source_url: Option<String>,
    /// Use unoptimised programs
    #[arg(long)]
    dev: bool,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let output = path::absolute(options.output.clone().unwrap_or(workspace.target.join("dist")))?;
    let is_free = !output.exists() || fs::read_dir(&output).is_ok_and(|mut files| files.next().is_none());
    ensure!(is_free || options.output.is_none(), "{} is in use: give --output a new or empty folder", output.display());
    let parent = output.parent().context("--output needs a folder")?;
    fs::create_dir_all(parent)?;
    // It gets its name only when it is whole.
    let scratch = tempfile::tempdir_in(parent)?;
    let folder = scratch.path().join("release");
    fs::create_dir(&folder)?;

    // First, since it checks the options, and the build takes minutes.
    write_chart(workspace, &options.repository, &folder)?;
    let programs = workspace.build(!options.dev)?;
    progress("Writing the release");
    let crates = Crates::read(workspace)?;
    let in_image = crates.linked_into(&[&images::PROGRAMS[..], &spawn_safe::TARGETS].concat())?;
    let in_cli = crates.linked_into(&[cli::PROGRAM])?;
    let image = image(workspace, options, &programs, &crates::notices(&in_image)?, scratch.path())?;
    let in_wheel = crates.linked_into(&[wheel::PROGRAM])?;
    let sbom = sbom::cyclone_dx(in_image.iter().chain(&in_cli).chain(&in_wheel).copied(), &image.layers[0])?;
    write(folder.join(format!("gpushare-{VERSION}.cdx.json")), serde_json::to_string_pretty(&sbom)?)?;
    archive::save(image, &folder.join(format!("gpushare-{VERSION}-image.tar")))?;
    cli::write_archive_and_manifest(workspace, options, &programs, &crates::notices(&in_cli)?, &folder)?;
    wheel::write_into(workspace, &programs, &folder)?;
    MANUAL.iter().try_for_each(|path| copy(workspace.root.join(path), folder.join(path)))?;
    let sums = "find . -type f -printf '%P\\0' | LC_ALL=C sort -z | xargs -0 sha256sum";
    write(folder.join("SHA256SUMS"), cmd!("bash", "-o", "pipefail", "-c", sums).current_dir(&folder).read()?)?;

    if !is_free {
        fs::remove_dir_all(&output)?;
    }
    fs::rename(folder, &output)?;
    println!("{}", output.display());
    Ok(())
}

/// The packaged chart, and the same as plain manifests. The CRDs are apart, since deleting them deletes every GpuShare.
fn write_chart(workspace: &Workspace, repository: &str, folder: &Path) -> Result<()> {
    let versions = Versions::default();
    let helm = kit::install(workspace, versions)?.join("bin/helm");
    let chart = tempfile::tempdir()?;
    copy(workspace.source("charts/gpushare"), &chart)?;
    let about: Value = serde_saphyr::from_str(&fs::read_to_string(chart.path().join("Chart.yaml"))?)?;
    ensure!(
        about["version"] == VERSION && about["appVersion"] == VERSION,
        "Cargo.toml has the version {VERSION}: give Chart.yaml the same version and appVersion"
    );
    // Edited as text, which keeps the comments.
    let values = fs::read_to_string(chart.path().join("values.yaml"))?;
    let (before, after) = values.split_once("repository: gpushare\n").context("values.yaml names another image")?;
    write(chart.path().join("values.yaml"), format!("{before}repository: {}\n{after}", Value::from(repository)))?;

    let template = |flags: &[&str]| {
        let mut template = cmd!(helm, "template", "gpushare", chart.path(), "--namespace=gpushare-system");
        template.args(["--kube-version", versions.kubernetes()]).args(flags).read()
    };
    let rest = template(&["--no-hooks", "--set=crds.install=false"]);
    write(
        folder.join("gpushare.yaml"),
        rest.context("--repository needs a name such as registry.example.com/gpushare")?,
    )?;
    for part in ["crds", "clean-up"] {
        write(
            folder.join(format!("gpushare-{part}.yaml")),
            template(&[&format!("--show-only=templates/{part}.yaml")])?,
        )?;
    }
    cmd!(helm, "package", chart.path(), "--destination", folder).read().map(drop)
}

/// The product's image, with a layer of licence `notices` and labels that say where it came from.
fn image(workspace: &Workspace, options: &Options, programs: &Path, notices: &str, scratch: &Path) -> Result<Image> {
    let [own_layer, notices_layer, tree] = ["own", "notices", "tree"].map(|name| scratch.join(name));
    [&own_layer, &notices_layer].iter().try_for_each(fs::create_dir)?;
    let name = format!("{}:{VERSION}", options.repository);
    let mut image = images::product(workspace, name, programs, !options.dev, &own_layer)?;
    write(tree.join("usr/share/doc/gpushare").join(NOTICES), notices)?;
    archive::write_layer(&tree, &notices_layer)?;
    image.layers.push(notices_layer);

    // Sources from an archive have no commit.
    let git = |arguments: &[&str]| {
        let answer =
            workspace.root.join(".git").exists().then(|| cmd!("git", "-C", workspace.root).args(arguments).read());
        Ok::<_, anyhow::Error>(answer.transpose()?.map(|line| line.trim().to_owned()))
    };
    for (label, value) in [
        ("revision", git(&["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"])?),
        ("created", git(&["log", "-1", "--format=%cI"])?),
        ("source", options.source_url.clone()),
    ] {
        if let Some(value) = value {
            image.config["Labels"][format!("org.opencontainers.image.{label}")] = value.into();
        }
    }
    Ok(image)
}
