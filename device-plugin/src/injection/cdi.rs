//! Reads the node's CDI specs, and writes gpushare's own.
//!
//! The GPU Operator leaves only a spec for its management containers, whose one device is every GPU. gpushare's spec
//! has the rest of it: the driver's files, and the hooks that make them usable.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

pub const MANAGEMENT_KIND: &str = "management.nvidia.com/gpu";
/// The kubelet uses this name again whenever it restarts a container, so it must never change.
pub const DRIVER_DEVICE: (&str, &str) = ("gpushare.dev/driver", "nvidia");
const DEFAULT_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub kind: String,
    pub folder: PathBuf,
    /// Each device's name, with a file or device node that it needs and the node lacks.
    pub devices: BTreeMap<String, Option<String>>,
    /// A file that all devices mount or run and the node lacks, as after an upgrade of the driver.
    pub missing_file: Option<String>,
    pub content: Value,
}

impl Spec {
    /// Whether every container runtime that has CDI knows its version.
    pub fn has_early_version(&self) -> bool {
        matches!(self.content["cdiVersion"].as_str(), Some("0.3.0" | "0.4.0" | "0.5.0"))
    }
}

/// The specs in these folders of the node, in the folders' order. One that cannot be parsed is left out, as the
/// container runtime leaves it out.
pub fn read(dirs: Option<&[PathBuf]>, on_node: impl Fn(&Path) -> PathBuf) -> Vec<Spec> {
    let default_dirs = DEFAULT_DIRS.map(PathBuf::from);
    let dirs = dirs.filter(|dirs| !dirs.is_empty()).unwrap_or(&default_dirs);
    let exists = |file: &str| on_node(file.as_ref()).symlink_metadata().is_ok();
    let mut specs = Vec::new();
    for dir in dirs {
        let files = fs::read_dir(on_node(dir)).into_iter().flatten().flatten();
        specs.extend(files.filter_map(|file| parse(&file.path())).map(|content| spec(content, dir, exists)));
    }
    specs
}

fn parse(file: &Path) -> Option<Value> {
    let text = || fs::read_to_string(file).ok();
    match file.extension()?.to_str()? {
        "json" => serde_json::from_str(&text()?).ok(),
        "yaml" => serde_saphyr::from_str(&text()?).ok(),
        _ => None,
    }
}

fn spec(content: Value, folder: &Path, exists: impl Fn(&str) -> bool) -> Spec {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let missing = |item: &Value| {
        item["hostPath"].as_str().or(item["path"].as_str()).filter(|file| !exists(file)).map(String::from)
    };
    let missing_file = |edits: &Value| items(&edits["mounts"]).chain(items(&edits["hooks"])).find_map(missing);
    // The runtime reads a device node on the node only if the spec does not give its numbers.
    let missing_node =
        |edits: &Value| items(&edits["deviceNodes"]).filter(|node| node["major"].is_null()).find_map(missing);
    let common = &content["containerEdits"];
    let device = |device: &Value| {
        let own = &device["containerEdits"];
        Some((device["name"].as_str()?.to_owned(), missing_file(own).or(missing_node(own)).or(missing_node(common))))
    };
    Spec {
        kind: content["kind"].as_str().unwrap_or_default().into(),
        folder: folder.into(),
        devices: items(&content["devices"]).filter_map(device).collect(),
        missing_file: missing_file(common),
        content,
    }
}

/// The spec by which a container runtime would resolve this device, or why it would fail.
pub fn resolve<'a>(specs: &'a [Spec], kind: &str, name: &str) -> Result<&'a Spec, String> {
    let found: Vec<_> = specs.iter().filter(|spec| spec.kind == kind && spec.devices.contains_key(name)).collect();
    let spec = found.last().ok_or_else(|| format!("no CDI spec has the device {kind}={name}"))?;
    if let Some([twice, _]) = found.array_windows().find(|[a, b]| a.folder == b.folder) {
        let folder = twice.folder.display();
        return Err(format!("two CDI specs in {folder} define the device {kind}={name}, and one must be deleted"));
    }
    match spec.missing_file.as_ref().or(spec.devices[name].as_ref()) {
        Some(file) => Err(format!("the CDI spec for {kind} needs {file:?}, which the node no longer has")),
        None => Ok(spec),
    }
}

/// A spec whose one device is the driver of the `management` spec, and no GPU.
pub fn driver_spec(management: &Spec) -> Value {
    let ((kind, name), content) = (DRIVER_DEVICE, &management.content);
    let mut edits = content["containerEdits"].clone();
    edits.as_object_mut().map(|edits| edits.remove("deviceNodes"));
    json!({"cdiVersion": content["cdiVersion"], "kind": kind, "devices": [{"name": name, "containerEdits": edits}]})
}

pub fn write_driver_spec(dir: &Path, spec: &Value) -> io::Result<()> {
    let (file, draft, text) = (dir.join("gpushare.json"), dir.join("gpushare.draft"), spec.to_string());
    if fs::read_to_string(&file).is_ok_and(|old| old == text) {
        return Ok(());
    }
    fs::write(&draft, text)?;
    fs::rename(draft, file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANAGEMENT: &str = "---
cdiVersion: 0.5.0
kind: management.nvidia.com/gpu
devices:
    - name: all
      containerEdits:
        deviceNodes:
            - path: /dev/nvidia0
containerEdits:
    deviceNodes:
        - path: /dev/nvidia1
    hooks:
        - {hookName: createContainer, path: /hook}
    mounts:
        - {hostPath: /libcuda.so.580, containerPath: /usr/lib64/libcuda.so.580}
";

    #[test]
    fn the_driver_spec_has_the_management_specs_files_and_hooks_and_none_of_its_gpus() {
        let node = tempfile::tempdir().unwrap();
        let dir = node.path().join("etc/cdi");
        fs::create_dir_all(&dir).unwrap();
        for (file, text) in [("management.yaml", MANAGEMENT), ("broken.json", "{"), ("old.yaml.bak", MANAGEMENT)] {
            fs::write(dir.join(file), text).unwrap();
        }
        let read = || read(None, |path| node.path().join(path.strip_prefix("/").unwrap()));
        let [management] = &read()[..] else { panic!("{:?}", read()) };
        assert_eq!(management.missing_file.as_deref(), Some("/libcuda.so.580"));

        fs::write(node.path().join("libcuda.so.580"), "").unwrap();
        assert_eq!(read()[0].missing_file.as_deref(), Some("/hook"));
        fs::write(node.path().join("hook"), "").unwrap();
        assert_eq!(read()[0].missing_file, None);
        let ours = driver_spec(management).to_string();
        assert!(ours.contains("/hook") && ours.contains("libcuda") && !ours.contains("/dev/nvidia"), "{ours}");
    }

    #[test]
    fn a_device_does_not_resolve_if_a_node_of_it_is_gone_or_one_folder_defines_it_twice() {
        let outcome = |folders: &[&str], node: Value| {
            let device = json!({"name": "0", "containerEdits": {"deviceNodes": [node]}});
            let content = json!({"kind": "k", "devices": [device]});
            let in_folder = |folder: &&str| spec(content.clone(), folder.as_ref(), |file| file == "/dev/nvidia0");
            let specs: Vec<_> = folders.iter().map(in_folder).collect();
            resolve(&specs, "k", "0").map_or_else(|why| why, |spec| format!("from {}", spec.folder.display()))
        };
        for (folders, node, expected) in [
            (&["/etc", "/run"][..], json!({"path": "/dev/nvidia0"}), "from /run"),
            (&["/etc", "/etc"], json!({"path": "/dev/nvidia0"}), "two CDI specs in /etc"),
            (&["/etc"], json!({"path": "/dev/dri/card1"}), "/dev/dri/card1"),
            (&["/etc"], json!({"path": "/dev/dri/card1", "type": "c", "major": 226}), "from /etc"),
            (&["/etc"], json!({"path": "/dev/nvidia0", "hostPath": "/driver/dev/nvidia0"}), "/driver/dev"),
        ] {
            let found = outcome(folders, node);
            assert!(found.contains(expected), "{found}");
        }
    }
}
