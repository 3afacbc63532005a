//! Builds a JSON patch step by step. It names only what it adds, so fields newer than our types pass through untouched.

use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde_json::{Value, json};

/// The answer for a pod that is let in.
#[derive(Debug)]
pub struct Admitted {
    pub patch: json_patch::Patch,
    pub warnings: Vec<String>,
}

pub struct PatchBuilder {
    /// The pod as the operations so far leave it.
    pod: Value,
    operations: Vec<PatchOperation>,
    warnings: Vec<String>,
}

impl PatchBuilder {
    pub fn of(pod: &Pod) -> Self {
        Self { pod: json!(pod), operations: Vec::new(), warnings: Vec::new() }
    }

    /// Sets a field that the pod does not have yet.
    pub fn add(&mut self, path: &[&str], value: impl Serialize) {
        if !self.has(path) {
            self.set(path, value);
        }
    }

    /// Sets a field unless it has this value already.
    pub fn ensure(&mut self, path: &[&str], value: impl Serialize) {
        if self.pod.pointer(pointer(path).as_str()) != Some(&json!(value)) {
            self.set(path, value);
        }
    }

    /// Sets a field, making the objects above it as needed.
    pub fn set(&mut self, path: &[&str], value: impl Serialize) {
        match path.split_last() {
            Some((field, parent)) if !self.has(parent) => self.set(parent, json!({*field: value})),
            _ => self.apply(PatchOperation::Add(AddOperation { path: pointer(path), value: json!(value) })),
        }
    }

    pub fn append(&mut self, list: &[&str], item: impl Serialize) {
        self.insert(list, "-", item);
    }

    pub fn prepend(&mut self, list: &[&str], item: impl Serialize) {
        self.insert(list, "0", item);
    }

    pub fn remove(&mut self, path: &[&str]) {
        if self.has(path) {
            self.apply(PatchOperation::Remove(RemoveOperation { path: pointer(path) }));
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    pub fn finish(self) -> Admitted {
        Admitted { patch: Patch(self.operations), warnings: self.warnings }
    }

    fn insert(&mut self, list: &[&str], position: &str, item: impl Serialize) {
        if self.has(list) { self.set(&[list, &[position]].concat(), item) } else { self.set(list, [item]) }
    }

    fn has(&self, path: &[&str]) -> bool {
        self.pod.pointer(pointer(path).as_str()).is_some()
    }

    fn apply(&mut self, operation: PatchOperation) {
        json_patch::patch(&mut self.pod, std::slice::from_ref(&operation)).expect("the path's parent exists");
        self.operations.push(operation);
    }
}

fn pointer(path: &[&str]) -> PointerBuf {
    PointerBuf::from_tokens(path.iter().copied())
}
