//! Patches the pod's own containers. Those with a share get the GPU resource, their variables, a `/dev/shm` and an
//! `/etc/ld.so.preload` that loads the library of `spawn-safe/`. Those with neither a share nor a whole GPU get
//! `NVIDIA_VISIBLE_DEVICES=void`, so that the NVIDIA runtime gives them no GPU.

use std::{collections::HashSet, path::Path};

use gpushare_api::{
    GpuShareSpec,
    names::{
        COMPUTE_BURST_ENV, ENGINE_SIZING_ENV, MEMORY_LIMIT_ENV, MEMORY_RESOURCE, MPS_MOUNT, PIPE_DIRECTORY_ENV,
        PRELOAD_ANNOTATION, PRELOAD_LIBRARY, PRIORITY_ENV, PYTHON_SPAWN_ENV, SPAWN_SAFE_MOUNT, VISIBLE_DEVICES_ENV,
        memory_limit,
    },
    share::{ComputePriority, PythonSpawn},
};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, VolumeMount};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    compute_limit,
    gpu_containers::PodContainer,
    patch::PatchBuilder,
    refusal::Refusal,
    settings::Settings,
    variables::{self, own_value},
};

/// The value of `NVIDIA_VISIBLE_DEVICES` that gives no GPU. CUDA images set it to `all`.
pub const NO_GPU: &str = "void";
const SHM: &str = "/dev/shm";
const PRELOAD_FILE: &str = "/etc/ld.so.preload";
const PRELOAD_VOLUME: &str = "gpushare-preload";
const NEVER: &str = "never";
const ON: &str = "on";

pub fn patch_containers(
    pod: &Pod,
    spec: &PodSpec,
    containers: &[PodContainer],
    share: Option<&GpuShareSpec>,
    settings: &Settings,
    patch: &mut PatchBuilder,
) -> Result<(), Refusal> {
    for container in containers {
        if container.shares_a_gpu {
            check_mounts(container.spec)?;
            add_share(container, share, patch);
        } else if container.whole_gpu(settings).is_none() {
            variables::set(container, VISIBLE_DEVICES_ENV, Some(NO_GPU), patch);
        }
    }
    let gpu_containers = || containers.iter().filter(|container| container.shares_a_gpu);

    // A pod in the node's IPC namespace has asked for the node's /dev/shm.
    if spec.host_ipc != Some(true) {
        let size = share.and_then(|share| share.shm_size.as_ref()).unwrap_or(&settings.shm_size);
        let volume = json!({"emptyDir": {"medium": "Memory", "sizeLimit": size}});
        let unmounted: Vec<_> =
            gpu_containers().filter(|container| mount_over(container.spec, SHM).is_none()).collect();
        mount(spec, "gpushare-shm", volume, &unmounted, json!({"mountPath": SHM}), patch);
    }
    preload(pod, spec, gpu_containers().filter(|container| needs_preload(container.spec, share)), patch)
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

fn add_share(container: &PodContainer, share: Option<&GpuShareSpec>, patch: &mut PatchBuilder) {
    if let Some(share) = share {
        for list in ["limits", "requests"] {
            patch.add(&container.path(&["resources", list, MEMORY_RESOURCE]), share.memory.gib().to_string());
        }
    }
    let priority = |priority| if priority == ComputePriority::Low { "1" } else { "0" }.to_owned();
    // A value of `None` leaves the variable to the device plugin. A container that sets it itself overrides that too,
    // and gets a warning.
    let per_process = share.and_then(|share| Some(memory_limit(share.memory_per_process.as_ref()?.mib())));
    variables::set(container, MEMORY_LIMIT_ENV, per_process.as_deref(), patch);
    compute_limit::set(container, share, patch);
    for (name, value) in [
        (PRIORITY_ENV, share.and_then(|share| share.compute_priority.map(priority))),
        (PYTHON_SPAWN_ENV, Some(spawn_mode(share).to_owned())),
        (PIPE_DIRECTORY_ENV, None),
        (VISIBLE_DEVICES_ENV, None),
    ] {
        variables::set(container, name, value.as_deref(), patch);
    }
    let burst = share.and_then(|share| share.compute_burst).map(switch);
    for (name, value) in [(ENGINE_SIZING_ENV, engine_sizing(share)), (COMPUTE_BURST_ENV, burst)] {
        if value.is_some() {
            variables::set(container, name, value, patch);
        }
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
    share?.engine_sizing.map(switch)
}

fn switch(is_on: bool) -> &'static str {
    if is_on { ON } else { "off" }
}

/// Mounts `/etc/ld.so.preload`. The downward API makes that file from an annotation, so no ConfigMap is needed.
fn preload<'a>(
    pod: &Pod,
    spec: &PodSpec,
    containers: impl Iterator<Item = &'a PodContainer<'a>>,
    patch: &mut PatchBuilder,
) -> Result<(), Refusal> {
    if pod.annotations().get(PRELOAD_ANNOTATION).is_some_and(|own| own != PRELOAD_LIBRARY) {
        return Err(Refusal::ForeignAnnotation { annotation: PRELOAD_ANNOTATION });
    }
    let mut unmounted = Vec::new();
    for container in containers {
        match mount_over(container.spec, PRELOAD_FILE) {
            None => unmounted.push(container),
            Some(own) if own.name.starts_with(PRELOAD_VOLUME) => {}
            Some(_) => {
                let name = &container.spec.name;
                patch.warn(format!("the container {name:?} mounts its own {PRELOAD_FILE}: pythonSpawn is off"));
                continue;
            }
        }
        patch.add(&["metadata", "annotations", PRELOAD_ANNOTATION], PRELOAD_LIBRARY);
    }
    let field = json!({"fieldPath": format!("metadata.annotations['{PRELOAD_ANNOTATION}']")});
    let volume = json!({"downwardAPI": {"items": [{"path": "ld.so.preload", "fieldRef": field}]}});
    let place = json!({"mountPath": PRELOAD_FILE, "subPath": "ld.so.preload", "readOnly": true});
    mount(spec, PRELOAD_VOLUME, volume, &unmounted, place, patch);
    Ok(())
}

/// The container's mount at `path` or at a folder above it.
fn mount_over<'a>(container: &'a Container, path: &str) -> Option<&'a VolumeMount> {
    let mut mounts = container.volume_mounts.iter().flatten();
    mounts.find(|mount| Path::new(path).starts_with(Path::new("/").join(&mount.mount_path)))
}

/// Adds `volume` under a name that is free, and mounts it at `place` in each of `members`.
fn mount(
    spec: &PodSpec,
    name: &str,
    mut volume: Value,
    containers: &[&PodContainer],
    mut place: Value,
    patch: &mut PatchBuilder,
) {
    if containers.is_empty() {
        return;
    }
    let taken: HashSet<_> = spec.volumes.iter().flatten().map(|volume| &volume.name).collect();
    let mut names = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
    volume["name"] = json!(names.find(|name| !taken.contains(name)));
    place["name"] = volume["name"].clone();
    patch.append(&["spec", "volumes"], volume);
    for container in containers {
        patch.append(&container.path(&["volumeMounts"]), &place);
    }
}
