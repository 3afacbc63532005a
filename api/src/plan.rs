//! A pod's *plan*: the GPUs that the scheduler extender chose for it. The extender writes them into the annotation
//! `gpushare.dev/planned-gpu` as it binds the pod, and the device plugin allocates from those GPUs.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;

use crate::{names::MEMORY_RESOURCE, pod};

/// The value of [`crate::names::PLANNED_GPU_ANNOTATION`]: UUIDs with commas between, that of the shared GPU first.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Plan {
    /// The GPU of all of the pod's share containers.
    pub shared: Option<String>,
    /// The GPUs that the pod gets whole.
    pub whole: Vec<String>,
}

impl Plan {
    /// Empty for a pod that placement did not bind.
    pub fn of(pod: &Pod) -> Self {
        let mut uuids = pod::planned_gpus(pod).map(String::from);
        let shared = pod::requests(pod, MEMORY_RESOURCE).next().and_then(|_| uuids.next());
        Self { shared, whole: uuids.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_none() && self.whole.is_empty()
    }

    /// Every UUID, in the annotation's order.
    pub fn gpus(&self) -> impl Iterator<Item = &str> {
        self.shared.iter().chain(&self.whole).map(String::as_str)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.gpus()).join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::names::{PLANNED_GPU_ANNOTATION, WHOLE_RESOURCE};

    fn plan(resource: &str, annotation: Option<&str>) -> Plan {
        let annotations = annotation.map(|text| json!({PLANNED_GPU_ANNOTATION: text}));
        let containers = json!([{"name": "c", "resources": {"limits": {resource: "2"}}}]);
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}});
        Plan::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn the_first_gpu_is_the_shared_one_only_in_a_pod_that_has_a_share() {
        let (shared, whole) = (plan(MEMORY_RESOURCE, Some("a,b")), plan(WHOLE_RESOURCE, Some("a,b")));
        assert_eq!(shared, Plan { shared: Some("a".into()), whole: vec!["b".into()] });
        assert_eq!(whole, Plan { shared: None, whole: vec!["a".into(), "b".into()] });
        assert_eq!([shared.to_string(), whole.to_string()], ["a,b"; 2]);
        assert!(plan(MEMORY_RESOURCE, None).is_empty());
    }
}
