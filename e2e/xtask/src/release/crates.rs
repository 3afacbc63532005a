//! The crates that are linked into a program, from `cargo metadata`, and their licence notices.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{shell::Run, workspace::Workspace};

#[derive(Deserialize)]
pub struct Crates {
    packages: Vec<Crate>,
    resolve: Graph,
}

#[derive(Deserialize)]
pub struct Crate {
    id: String,
    pub name: String,
    pub version: String,
    license: Option<String>,
    /// Ours have none.
    pub source: Option<String>,
    manifest_path: PathBuf,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Graph {
    nodes: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    id: String,
    deps: Vec<Edge>,
}

#[derive(Deserialize)]
struct Edge {
    pkg: String,
    dep_kinds: Vec<EdgeKind>,
}

#[derive(Deserialize)]
struct EdgeKind {
    /// `dev` or `build`, or none for a crate that is linked.
    kind: Option<String>,
}

impl Crates {
    pub fn read(workspace: &Workspace) -> Result<Self> {
        let flags = ["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"];
        Ok(serde_json::from_str(&workspace.cargo().args(flags).read()?)?)
    }

    /// Our crates that have these targets, and all that they link.
    pub fn linked_into(&self, targets: &[&str]) -> Result<Vec<&Crate>> {
        let owner = |name: &&str| {
            let mut ours = self.packages.iter().filter(|package| package.source.is_none());
            let found = ours.find(|package| package.targets.iter().any(|target| target.name == *name));
            found.map(|package| &package.id).with_context(|| format!("no crate builds {name}"))
        };
        let mut pending = targets.iter().map(owner).collect::<Result<Vec<_>>>()?;
        let macros: BTreeSet<_> = self.packages.iter().filter(|package| package.is_macro()).map(|p| &p.id).collect();
        let mut linked = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if !macros.contains(id) && linked.insert(id) {
                let edges = self.resolve.nodes.iter().filter(|node| node.id == *id).flat_map(|node| &node.deps);
                let normal = edges.filter(|edge| edge.dep_kinds.iter().any(|edge| edge.kind.is_none()));
                pending.extend(normal.map(|edge| &edge.pkg));
            }
        }
        Ok(self.packages.iter().filter(|package| linked.contains(&package.id)).collect())
    }
}

impl Crate {
    fn is_macro(&self) -> bool {
        self.targets.iter().any(|target| target.kind == ["proc-macro"])
    }

    /// As an SPDX expression. Older crates write `/` for `OR`.
    pub fn license(&self) -> Result<String> {
        let written = self.license.as_ref().with_context(|| format!("the crate {} names no licence", self.name))?;
        Ok(Vec::from_iter(written.split('/').map(str::trim)).join(" OR "))
    }

    fn license_texts(&self) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for entry in fs::read_dir(self.manifest_path.with_file_name(""))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().to_uppercase();
            if entry.path().is_file() && ["LICEN", "COPY", "NOTICE"].iter().any(|start| name.starts_with(start)) {
                texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).trim().to_owned());
            }
        }
        Ok(texts)
    }
}

/// A list of others' crates, then each licence file that they ship, once, under the names of those that have it.
pub fn notices(crates: &[&Crate]) -> Result<String> {
    let mut page =
        "These programs contain Rust's standard library (MIT OR Apache-2.0) and these crates:\n\n".to_owned();
    let mut holders: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for library in crates.iter().filter(|library| library.source.is_some()) {
        page += &format!("{} {}: {}\n", library.name, library.version, library.license()?);
        library.license_texts()?.into_iter().for_each(|text| holders.entry(text).or_default().push(&library.name));
    }
    page.extend(holders.iter().map(|(text, names)| format!("\n===== {} =====\n\n{text}\n", names.join(", "))));
    Ok(page)
}
