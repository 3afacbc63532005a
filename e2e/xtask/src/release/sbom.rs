//! The software bill of materials, in CycloneDX: the crates in our programs, and the packages of the image's base.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{VERSION, crates::Crate};
use crate::{
    debian::{PACKAGE_RECORDS, field},
    shell::{Run, cmd},
};

pub fn cyclone_dx<'a>(crates: impl Iterator<Item = &'a Crate>, base_layer: &Path) -> Result<Value> {
    let mut components = crates.map(of_crate).collect::<Result<Vec<_>>>()?;

    let base = tempfile::tempdir()?;
    let records = format!("./{PACKAGE_RECORDS}");
    cmd!("tar", "-xf", base_layer.join("layer.tar"), "-C", base.path(), records, "./etc/os-release").read()?;
    let os_release = fs::read_to_string(base.path().join("etc/os-release"))?;
    for record in fs::read_dir(base.path().join(PACKAGE_RECORDS))? {
        let component = of_package(&fs::read_to_string(record?.path())?, &os_release);
        components.push(component.context("a package's record or the base's os-release is incomplete")?);
    }

    let distinct: BTreeMap<_, _> = components.iter().map(|component| (component["purl"].as_str(), component)).collect();
    let licenses = json!([{"expression": env!("CARGO_PKG_LICENSE")}]);
    Ok(json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": {"type": "application", "name": "gpushare", "version": VERSION, "licenses": licenses}},
        "components": Vec::from_iter(distinct.into_values()),
    }))
}

fn of_crate(library: &Crate) -> Result<Value> {
    let Crate { name, version, source, .. } = library;
    // A crate on crates.io could have the name of one of ours.
    let kind = if source.is_some() { "cargo" } else { "generic" };
    let mut component = component(kind, name, version, "");
    component["licenses"] = json!([{"expression": library.license()?}]);
    Ok(component)
}

/// Advisories name a package by its distribution and its source package, such as `glibc` for `libc6`.
fn of_package(control: &str, os_release: &str) -> Option<Value> {
    let os = |name| os_release.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches('"')));
    let (name, distribution) = (field(control, "Package")?, os("ID=")?);
    let source = field(control, "Source").unwrap_or(name).split(' ').next()?;
    let release = os("VERSION_ID=").or(os("VERSION_CODENAME="))?;
    let qualifiers =
        format!("?arch={}&distro={distribution}-{release}&upstream={source}", field(control, "Architecture")?);
    Some(component(&format!("deb/{distribution}"), name, field(control, "Version")?, &qualifiers))
}

fn component(kind: &str, name: &str, version: &str, qualifiers: &str) -> Value {
    let purl = format!("pkg:{kind}/{name}@{version}{qualifiers}").replace('+', "%2B");
    json!({"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_named_as_advisories_name_it() {
        let control = "Package: libstdc++6\nSource: gcc-12 (12.2.0-14)\nVersion: 12.2.0-14+b1\nArchitecture: amd64\n";
        let os_release = "VERSION_ID=\"12\"\nID_LIKE=other\nID=debian\n";
        assert_eq!(
            of_package(control, os_release).unwrap()["purl"],
            "pkg:deb/debian/libstdc%2B%2B6@12.2.0-14%2Bb1?arch=amd64&distro=debian-12&upstream=gcc-12"
        );
    }
}
