//! Reads the checkpoint of the kubelet's device manager, for what its pod-resources API leaves out: the pods' UIDs and
//! the devices of plain init containers.
//!
//! The format is the kubelet's own, so nothing depends on it alone. A file that cannot be read counts as empty.

use std::{collections::BTreeMap, fs, path::Path};

use serde::Deserialize;
use tracing::warn;

const FILE_NAME: &str = "kubelet_internal_checkpoint";

/// Go writes an empty list as `null`, hence the options.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Checkpoint {
    pod_device_entries: Option<Vec<Entry>>,
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

/// One container's devices of one resource. It outlives its pod until the kubelet next allocates a device.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Entry {
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    pub container_name: String,
    pub resource_name: String,
    #[serde(rename = "DeviceIDs")]
    ids_by_numa_node: BTreeMap<String, Vec<String>>,
}

impl Entry {
    pub fn device_ids(&self) -> Vec<String> {
        self.ids_by_numa_node.values().flatten().cloned().collect()
    }
}

impl Checkpoint {
    pub fn read(device_plugin_dir: &Path) -> Self {
        // There is no file until the first device plugin has registered.
        let Ok(text) = fs::read(device_plugin_dir.join(FILE_NAME)) else { return Self::default() };
        Self::parse(&text).inspect_err(|error| warn!("reading the kubelet's {FILE_NAME}: {error}")).unwrap_or_default()
    }

    pub fn parse(text: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct File {
            #[serde(rename = "Data")]
            data: Checkpoint,
        }
        Ok(serde_json::from_slice::<File>(text)?.data)
    }

    pub fn entries(&self) -> &[Entry] {
        self.pod_device_entries.as_deref().unwrap_or_default()
    }

    pub fn find(&self, pod_uid: &str, container: &str, resource: &str) -> Option<&Entry> {
        let mut entries = self.entries().iter();
        entries.find(|e| e.pod_uid == pod_uid && e.container_name == container && e.resource_name == resource)
    }

    /// The resources that have a healthy device.
    pub fn offered_resources(&self) -> impl Iterator<Item = &String> {
        let resources = self.registered_devices.iter().flatten();
        resources.filter(|(_, ids)| ids.as_ref().is_some_and(|ids| !ids.is_empty())).map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_with_no_allocations_and_a_disconnected_plugin_is_read() {
        let text = br#"{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{"a/x":[],"a/y":["1"]}},"Checksum":1}"#;
        let checkpoint = Checkpoint::parse(text).unwrap();
        assert!(checkpoint.entries().is_empty());
        assert_eq!(Vec::from_iter(checkpoint.offered_resources()), ["a/y"]);
    }
}
