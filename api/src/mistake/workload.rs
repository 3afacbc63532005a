//! Mistakes in a pod or in a workload's template: the share's label, its name, the resources and the variables.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{ResourceExt, core::ObjectMeta};

use super::{Mistake, spelling};
use crate::{
    GpuShareSpec,
    names::{EVICTION_MARKER_RESOURCE, MEMORY_RESOURCE, SHARE_LABEL, SIDECAR_RESOURCE, WHOLE_RESOURCE},
    pod,
    reason::MistakeReason,
    workload::Workload,
};

const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// What the checks need to know of the namespace and the cluster.
pub struct Surroundings<'a> {
    /// The share that the pod's label names, if it exists.
    pub share: Option<&'a GpuShareSpec>,
    /// The names of the namespace's shares, which are needed only if `share` is `None`. `None` if they are unknown.
    pub share_names: Option<&'a [String]>,
    pub whole_gpu_resource: &'a str,
    /// Whether it is known that no node offers the resource.
    pub is_unoffered: &'a dyn Fn(&str) -> bool,
}

/// Whether the workload asks for a GPU, or tries to. No other can have one of these mistakes.
pub fn concerns_gpus(workload: &Workload) -> bool {
    let places = [Some(&workload.metadata), workload.job_metadata.as_ref(), Some(&workload.pod.metadata)];
    let mut keys =
        places.into_iter().flatten().flat_map(|place| [&place.labels, &place.annotations]).flatten().flatten();
    keys.any(|(key, _)| spelling::is_like_share_label(key)) || !gpu_resources(&workload.pod).is_empty()
}

/// Whether the resource is one of gpushare's or NVIDIA's GPUs, or is spelt like one.
pub fn is_gpu_resource(name: &str) -> bool {
    spelling::is_like_our_resource(name) || name.starts_with("nvidia.com/gpu")
}

/// The resources of that kind that the pod asks for.
pub fn gpu_resources(pod: &Pod) -> BTreeSet<&str> {
    let asked = pod::containers(pod).flat_map(|container| {
        let limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
        limits.map(|(name, _)| name.as_str()).filter(|name| pod::amount(container, name) > 0)
    });
    asked.filter(|name| is_gpu_resource(name)).collect()
}

pub fn in_workload(workload: &Workload, surroundings: &Surroundings) -> Vec<Mistake> {
    let pod = &workload.pod;
    let mut mistakes = Vec::from_iter(match pod.labels().get(SHARE_LABEL) {
        Some(share) => missing_share(share, surroundings),
        None => misplaced_label(workload),
    });
    mistakes.extend(gpu_resources(pod).into_iter().filter_map(|name| resource(name, workload, surroundings)));
    mistakes.extend(share_containers(pod, surroundings.share).into_iter().filter_map(hidden_gpu));
    mistakes
}

fn misplaced_label(workload: &Workload) -> Option<Mistake> {
    let find = |entries: &Option<BTreeMap<String, String>>| {
        let (key, share) = entries.iter().flatten().find(|(key, _)| spelling::is_like_share_label(key))?;
        Some((key.clone(), share.clone()))
    };
    let outside = |place: &ObjectMeta, name: &str| {
        let (key, share) = find(&place.labels).or_else(|| find(&place.annotations))?;
        Some((format!("{key:?} is on the {name} and not on its pod template, so its pods get no GPU"), share))
    };
    let own = &workload.pod.metadata;
    let misspelt =
        find(&own.labels).map(|(key, share)| (format!("the label {key:?} is unknown and gives no GPU"), share));
    let (problem, share) = misspelt
        .or_else(|| {
            let (key, share) = find(&own.annotations)?;
            Some((format!("{key:?} is an annotation and not a label, so it gives no GPU"), share))
        })
        .or_else(|| outside(workload.job_metadata.as_ref()?, "jobTemplate"))
        .or_else(|| outside(&workload.metadata, &workload.kind))?;
    let cure = format!("write {SHARE_LABEL}: {share:?} under {}", workload.labels_path());
    Some(Mistake::new(MistakeReason::LabelMisplaced, problem, cure))
}

fn missing_share(share: &str, surroundings: &Surroundings) -> Option<Mistake> {
    let names = surroundings.share_names.filter(|_| surroundings.share.is_none())?;
    let existing = spelling::existing_shares(share, names.iter().map(String::as_str));
    let problem = format!("the namespace has no GpuShare {share:?} ({existing}), and pods are refused until it has");
    let cure = format!("correct the label {SHARE_LABEL}, or create the share");
    Some(Mistake::new(MistakeReason::ShareNotFound, problem, cure))
}

fn resource(name: &str, workload: &Workload, surroundings: &Surroundings) -> Option<Mistake> {
    let whole = surroundings.whole_gpu_resource;
    if [MEMORY_RESOURCE, SIDECAR_RESOURCE, EVICTION_MARKER_RESOURCE, whole].contains(&name) {
        return None;
    }
    let join = format!("join a share with the label {SHARE_LABEL} under {}", workload.labels_path());
    if name != WHOLE_RESOURCE && spelling::is_like_our_resource(name) {
        let cure = match spelling::meant_resource(name, whole) {
            MEMORY_RESOURCE => format!("write {MEMORY_RESOURCE} with a plain number of GiB, or remove it and {join}"),
            _ => format!("write {whole}"),
        };
        let problem = format!("there is no resource {name:?}, so a pod that asks for it stays Pending");
        return Some(Mistake::new(MistakeReason::UnknownResource, problem, cure));
    }
    (surroundings.is_unoffered)(name).then(|| {
        let problem = format!("no node offers {name:?}, so a pod that asks for it stays Pending");
        let cure = format!("write {whole} for a whole GPU, or remove it and {join}");
        Mistake::new(MistakeReason::ResourceNotOffered, problem, cure)
    })
}

/// The resource that no node offers and the one for whole GPUs, from the warning that [`resource`] writes.
pub fn read_unoffered(warning: &str) -> Option<(&str, &str)> {
    let (resource, rest) = warning.split_once("no node offers \"")?.1.split_once('"')?;
    Some((resource, rest.split_once(": write ")?.1.split_once(" for a whole GPU")?.0))
}

/// The containers that have a share, or that admission would give one.
fn share_containers<'a>(pod: &'a Pod, share: Option<&GpuShareSpec>) -> Vec<&'a Container> {
    let asking: Vec<_> = pod::requests(pod, MEMORY_RESOURCE).map(|(container, _)| container).collect();
    match share.map_or(&[][..], |share| &share.containers) {
        [] if asking.is_empty() && pod.labels().contains_key(SHARE_LABEL) => {
            Vec::from_iter(pod::default_container(pod))
        }
        [] => asking,
        named => pod::containers(pod).filter(|container| named.contains(&container.name)).collect(),
    }
}

fn hidden_gpu(container: &Container) -> Option<Mistake> {
    let variable = pod::variable(container, CUDA_VISIBLE_DEVICES).filter(|variable| variable.value_from.is_none())?;
    let value = variable.value.as_deref().unwrap_or_default();
    // CUDA stops reading the list at the first device that does not exist. A UUID or a reference may be right.
    let first = value.split(',').next().unwrap_or_default().trim();
    (first != "0" && !first.starts_with("GPU-") && !first.contains("$(")).then(|| {
        let problem = format!(
            "the container {:?} sets {CUDA_VISIBLE_DEVICES} to {value:?}, so CUDA finds no GPU",
            container.name
        );
        Mistake::new(MistakeReason::GpuHidden, problem, "remove the variable, since a share's GPU is always device 0")
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1::Deployment, batch::v1::CronJob};
    use serde_json::{Value, from_value, json};

    use super::*;

    /// In a namespace with the share `small`, where a node offers `nvidia.com/gpu.shared` and no other of NVIDIA's.
    fn said(workload: impl Into<Workload>) -> String {
        let (workload, small) = (workload.into(), GpuShareSpec::of("2Gi".parse().unwrap()));
        let surroundings = Surroundings {
            share: workload.pod.labels().get(SHARE_LABEL).filter(|name| *name == "small").map(|_| &small),
            share_names: Some(&["big".into(), "small".into()]),
            whole_gpu_resource: WHOLE_RESOURCE,
            is_unoffered: &|name| name != "nvidia.com/gpu.shared",
        };
        let mistakes = in_workload(&workload, &surroundings);
        assert!(mistakes.is_empty() || concerns_gpus(&workload));
        mistakes.iter().map(|mistake| format!("{mistake}\n")).collect()
    }

    fn deployment(metadata: Value, template: Value, containers: Value) -> Deployment {
        let template = json!({"metadata": template, "spec": {"containers": containers}});
        from_value(json!({"metadata": metadata, "spec": {"template": template}})).unwrap()
    }

    fn check(said: &str, expected: Option<&str>) {
        assert_eq!(said.lines().count(), usize::from(expected.is_some()), "{said}");
        assert!(said.contains(expected.unwrap_or_default()), "{said}");
    }

    #[test]
    fn the_label_must_be_the_templates_and_name_a_share() {
        let (small, none) = (json!({"labels": {SHARE_LABEL: "small"}}), json!({}));
        let cure = Some(r#"write gpushare.dev/share: "small" under spec.template.metadata.labels"#);
        for (own, template, expected) in [
            (&small, &small, None),
            (&none, &json!({"labels": {"gpushare": "x", "example.com/share": "x", "gpushare.dev/enabled": "x"}}), None),
            (&small, &none, cure),
            (&none, &json!({"annotations": {SHARE_LABEL: "small"}}), cure),
            (&none, &json!({"labels": {"gpushare.io/shares": "small"}}), cure),
            (&none, &json!({"labels": {SHARE_LABEL: "Small"}}), Some(r#""Small" (it has "small", "big")"#)),
            (&json!({"annotations": {SHARE_LABEL: "\x1b[2J\n"}}), &none, Some(r#""\u{1b}[2J\n""#)),
        ] {
            check(&said(deployment(own.clone(), template.clone(), json!([{"name": "c"}]))), expected);
        }
        let nightly: CronJob = from_value(json!({"spec": {"jobTemplate": {"metadata": small}}})).unwrap();
        check(&said(nightly), Some("under spec.jobTemplate.spec.template.metadata.labels"));
    }

    #[test]
    fn a_resource_must_exist() {
        for (name, amount, expected) in [
            (MEMORY_RESOURCE, "1", None),
            (WHOLE_RESOURCE, "1", None),
            ("nvidia.com/gpu.shared", "1", None),
            ("nvidia.com/gpu", "0", None),
            ("amd.com/gpu", "1", None),
            ("nvidia.com/gpu", "1", Some("write gpushare.dev/gpu for a whole GPU")),
            ("gpushare.dev/memory", "4Gi", Some("write gpushare.dev/memory-gib")),
            ("gpushar.dev/memory-gib", "4", Some("write gpushare.dev/memory-gib")),
            ("gpushare.dev/gpus", "1", Some("write gpushare.dev/gpu\n")),
        ] {
            let containers = json!([{"name": "c", "resources": {"limits": {name: amount}}}]);
            check(&said(deployment(json!({}), json!({}), containers)), expected);
        }
    }

    #[test]
    fn the_warning_of_a_resource_that_no_node_offers_reads_back() {
        let containers = json!([{"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]);
        let warning = said(deployment(json!({}), json!({}), containers));
        assert_eq!(read_unoffered(&warning), Some(("nvidia.com/gpu", WHOLE_RESOURCE)));
    }

    #[test]
    fn only_a_share_container_must_see_device_0() {
        let hidden = Some("sets CUDA_VISIBLE_DEVICES");
        for (model, helper, expected) in
            [("0", "1", None), ("0,1", "", None), ("$(GPU)", "-1", None), ("1", "0", hidden), ("", "0", hidden)]
        {
            let containers = [("model", model), ("helper", helper)]
                .map(|(name, value)| json!({"name": name, "env": [{"name": CUDA_VISIBLE_DEVICES, "value": value}]}));
            check(&said(deployment(json!({}), json!({"labels": {SHARE_LABEL: "small"}}), json!(containers))), expected);
        }
    }
}
