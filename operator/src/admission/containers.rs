//! What the pod's own containers get: the resource, the environment and two mounts.

use std::{collections::HashSet, path::Path};

use gpushare_api::{
    GpuShareSpec,
    names::{
        ENGINE_SIZING_ENV, MEMORY_LIMIT_ENV, MEMORY_RESOURCE, MPS_MOUNT, PIPE_DIRECTORY_ENV, PRELOAD_ANNOTATION,
        PRELOAD_LIBRARY, PRIORITY_ENV, PYTHON_SPAWN_ENV, SPAWN_SAFE_MOUNT, VISIBLE_DEVICES_ENV, memory_limit,
    },
    share::{ComputePriority, PythonSpawn},
};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, VolumeMount};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    Refusal, Settings,
    choose::Member,
    compute_limit,
    patch::Edits,
    variables::{self, own_value},
};

/// The NVIDIA runtime's word for no GPU. CUDA images ask for all of them.
pub const NO_GPU: &str = "void";
const SHM: &str = "/dev/shm";
const PRELOAD_FILE: &str = "/etc/ld.so.preload";
const PRELOAD_VOLUME: &str = "gpushare-preload";
const NEVER: &str = "never";
const ON: &str = "on";

pub fn equip(
    pod: &Pod,
    spec: &PodSpec,
    members: &[Member],
    share: Option<&GpuShareSpec>,
    settings: &Settings,
    edits: &mut Edits,
) -> Result<(), Refusal> {
    for member in members {
        if member.shares_a_gpu {
            check_mounts(member.container)?;
            give_share(member, share, edits);
        } else if member.whole_gpu(settings).is_none() {
            variables::set(member, VISIBLE_DEVICES_ENV, Some(NO_GPU), edits);
        }
    }
    let sharers = || members.iter().filter(|member| member.shares_a_gpu);

    // A pod in the node's IPC namespace has asked for the node's /dev/shm.
    if spec.host_ipc != Some(true) {
        let size = share.and_then(|share| share.shm_size.as_ref()).unwrap_or(&settings.shm_size);
        let volume = json!({"emptyDir": {"medium": "Memory", "sizeLimit": size}});
        let lacking: Vec<_> = sharers().filter(|member| mount_over(member.container, SHM).is_none()).collect();
        mount(spec, "gpushare-shm", volume, &lacking, json!({"mountPath": SHM}), edits);
    }
    preload(pod, spec, sharers().filter(|member| needs_preload(member.container, share)), edits)
}

/// Both the repair of forked children and the sizing of engines are loaded by the preload library.
fn needs_preload(container: &Container, share: Option<&GpuShareSpec>) -> bool {
    own_value(container, PYTHON_SPAWN_ENV).unwrap_or(spawn_mode(share)) != NEVER
        || own_value(container, ENGINE_SIZING_ENV).or(engine_sizing(share)) == Some(ON)
}

fn check_mounts(container: &Container) -> Result<(), Refusal> {
    let mut paths = container.volume_mounts.iter().flatten().map(|mount| &mount.mount_path);
    match paths.find(|path| [MPS_MOUNT, SPAWN_SAFE_MOUNT].iter().any(|ours| Path::new(path).starts_with(ours))) {
        Some(path) => Err(Refusal::MountHidden { container: container.name.clone(), path: path.clone() }),
        None => Ok(()),
    }
}

fn give_share(member: &Member, share: Option<&GpuShareSpec>, edits: &mut Edits) {
    if let Some(share) = share {
        for list in ["limits", "requests"] {
            edits.add(&member.path(&["resources", list, MEMORY_RESOURCE]), share.memory.gib().to_string());
        }
    }
    let priority = |priority| if priority == ComputePriority::Low { "1" } else { "0" }.to_owned();
    // Where there is no value the plugin's applies, and the pod's own would hide that just the same.
    let per_process = share.and_then(|share| Some(memory_limit(share.memory_per_process.as_ref()?.mib())));
    variables::set(member, MEMORY_LIMIT_ENV, per_process.as_deref(), edits);
    compute_limit::set(member, share.and_then(GpuShareSpec::requested_compute_limit), edits);
    for (name, value) in [
        (PRIORITY_ENV, share.and_then(|share| share.compute_priority.map(priority))),
        (PYTHON_SPAWN_ENV, Some(spawn_mode(share).to_owned())),
        (PIPE_DIRECTORY_ENV, None),
        (VISIBLE_DEVICES_ENV, None),
    ] {
        variables::set(member, name, value.as_deref(), edits);
    }
    if let Some(sizing) = engine_sizing(share) {
        variables::set(member, ENGINE_SIZING_ENV, Some(sizing), edits);
    }
}

fn spawn_mode(share: Option<&GpuShareSpec>) -> &'static str {
    match share.and_then(|share| share.python_spawn).unwrap_or_default() {
        PythonSpawn::Auto => "auto",
        PythonSpawn::Strict => "strict",
        PythonSpawn::Always => "always",
        PythonSpawn::Never => NEVER,
    }
}

fn engine_sizing(share: Option<&GpuShareSpec>) -> Option<&'static str> {
    Some(if share?.engine_sizing? { ON } else { "off" })
}

/// Mounts the list of libraries to preload. The downward API makes a file of an annotation, with no other object.
fn preload<'a>(
    pod: &Pod,
    spec: &PodSpec,
    members: impl Iterator<Item = &'a Member<'a>>,
    edits: &mut Edits,
) -> Result<(), Refusal> {
    if pod.annotations().get(PRELOAD_ANNOTATION).is_some_and(|own| own != PRELOAD_LIBRARY) {
        return Err(Refusal::ForeignAnnotation { annotation: PRELOAD_ANNOTATION });
    }
    let mut lacking = Vec::new();
    for member in members {
        match mount_over(member.container, PRELOAD_FILE) {
            None => lacking.push(member),
            Some(own) if own.name.starts_with(PRELOAD_VOLUME) => {}
            Some(_) => {
                let container = &member.container.name;
                edits.warn(format!("the container {container:?} mounts its own {PRELOAD_FILE}: pythonSpawn is off"));
                continue;
            }
        }
        edits.add(&["metadata", "annotations", PRELOAD_ANNOTATION], PRELOAD_LIBRARY);
    }
    let field = json!({"fieldPath": format!("metadata.annotations['{PRELOAD_ANNOTATION}']")});
    let volume = json!({"downwardAPI": {"items": [{"path": "ld.so.preload", "fieldRef": field}]}});
    let place = json!({"mountPath": PRELOAD_FILE, "subPath": "ld.so.preload", "readOnly": true});
    mount(spec, PRELOAD_VOLUME, volume, &lacking, place, edits);
    Ok(())
}

/// The container's mount at `path` or at a folder above it.
fn mount_over<'a>(container: &'a Container, path: &str) -> Option<&'a VolumeMount> {
    let mut mounts = container.volume_mounts.iter().flatten();
    mounts.find(|mount| Path::new(path).starts_with(Path::new("/").join(&mount.mount_path)))
}

/// Adds `volume` under a name that is free, and mounts it at `place` in each of `members`.
fn mount(spec: &PodSpec, name: &str, mut volume: Value, members: &[&Member], mut place: Value, edits: &mut Edits) {
    if members.is_empty() {
        return;
    }
    let taken: HashSet<_> = spec.volumes.iter().flatten().map(|volume| &volume.name).collect();
    let mut names = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
    volume["name"] = json!(names.find(|name| !taken.contains(name)));
    place["name"] = volume["name"].clone();
    edits.append(&["spec", "volumes"], volume);
    for member in members {
        edits.append(&member.path(&["volumeMounts"]), &place);
    }
}
