//! Reads the node's CDI specs, and writes gpushare's own.
//!
//! The GPU Operator leaves only a spec for its management containers, whose one device is every GPU. gpushare's spec
//! has the rest of it: the driver's files, and the hooks that make them usable.

use std::{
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
    pub devices: Vec<String>,
    /// A file that it mounts and the node lacks, as after an upgrade of the driver.
    pub missing_file: Option<String>,
    pub content: Value,
}

/// The specs in these folders of the node. A later one overrides an earlier one. One that cannot be parsed is left out,
/// as the container runtime leaves it out.
pub fn read(dirs: Option<&[PathBuf]>, on_node: impl Fn(&Path) -> PathBuf) -> Vec<Spec> {
    let default_dirs = DEFAULT_DIRS.map(PathBuf::from);
    let dirs = dirs.filter(|dirs| !dirs.is_empty()).unwrap_or(&default_dirs);
    let files = dirs.iter().filter_map(|dir| fs::read_dir(on_node(dir)).ok()).flatten().flatten();
    let contents = files.filter_map(|file| {
        let text = || fs::read_to_string(file.path()).ok();
        match file.path().extension()?.to_str()? {
            "json" => serde_json::from_str(&text()?).ok(),
            "yaml" => serde_saphyr::from_str(&text()?).ok(),
            _ => None,
        }
    });
    contents.map(|content| spec(content, |file| on_node(file.as_ref()).symlink_metadata().is_ok())).collect()
}

fn spec(content: Value, exists: impl Fn(&str) -> bool) -> Spec {
    let each = |list: &Value, field| -> Vec<String> {
        list.as_array().into_iter().flatten().filter_map(|item| Some(item[field].as_str()?.to_owned())).collect()
    };
    Spec {
        kind: content["kind"].as_str().unwrap_or_default().into(),
        devices: each(&content["devices"], "name"),
        missing_file: each(&content["containerEdits"]["mounts"], "hostPath").into_iter().find(|file| !exists(file)),
        content,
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
        assert_eq!(read()[0].missing_file, None);
        let ours = driver_spec(management).to_string();
        assert!(ours.contains("/hook") && ours.contains("libcuda") && !ours.contains("/dev/nvidia"), "{ours}");
    }
}
