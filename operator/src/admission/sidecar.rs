//! Adds gpushare's sidecar, which holds the pod's containers back until the GPU is healthy, and turns the pod unready
//! when it is not. The device plugin's `PreStartContainer` also waits for a healthy GPU, but the kubelet skips that
//! call just after its own restart.

use gpushare_api::{
    names::{SIDECAR_CONTAINER, SIDECAR_RESOURCE, VISIBLE_DEVICES_ENV},
    pod,
    sidecar::READINESS_PORT_ENV,
};
use k8s_openapi::api::core::v1::{Container, LimitRangeItem, PodSpec};
use serde_json::{Value, json};

use super::{
    containers::NO_GPU, gpu_containers::PodContainer, patch::PatchBuilder, refusal::Refusal, settings::SidecarSettings,
    sidecar_resources,
};

const PROGRAM: &str = "gpushare-sidecar";
const READINESS_PORT: i32 = 26583;
const IMAGE_USER: u32 = 65532;

/// Whether we added this container. The image cannot tell, since other webhooks rewrite images.
fn is_ours(container: &Container) -> bool {
    container.name == SIDECAR_CONTAINER
        && container.restart_policy.as_deref() == Some("Always")
        && container.command.as_ref().is_some_and(|command| *command == [PROGRAM, "run"])
        && pod::amount(container, SIDECAR_RESOURCE) == 1
}

/// Refuses a pod whose own containers have taken the sidecar's name or resource.
pub fn check_reserved_names(containers: &[PodContainer], is_needed: bool) -> Result<(), Refusal> {
    for PodContainer { spec: container, is_init, shares_a_gpu, .. } in containers {
        if is_needed && container.name == SIDECAR_CONTAINER {
            if !is_ours(container) || !is_init || *shares_a_gpu {
                return Err(Refusal::SidecarNameTaken);
            }
        } else if pod::amount(container, SIDECAR_RESOURCE) > 0 {
            return Err(Refusal::SidecarResourceTaken { container: container.name.clone() });
        }
    }
    Ok(())
}

pub fn add(spec: &PodSpec, limits: &[LimitRangeItem], settings: &SidecarSettings, patch: &mut PatchBuilder) {
    if !spec.init_containers.iter().flatten().any(is_ours) {
        patch.prepend(&["spec", "initContainers"], container(spec, limits, settings));
    }
}

fn container(spec: &PodSpec, limits: &[LimitRangeItem], settings: &SidecarSettings) -> Value {
    let mut resources = json!({"requests": {SIDECAR_RESOURCE: "1"}, "limits": {SIDECAR_RESOURCE: "1"}});
    for (list, resource, amount) in sidecar_resources::fit(spec, limits, &settings.resources) {
        resources[list][resource] = amount.into();
    }
    let mut security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    // Only replace root. The sidecar runs as any other user, and some clusters allow only the UIDs that they assign.
    if spec.security_context.as_ref().and_then(|context| context.run_as_user) == Some(0) {
        security["runAsUser"] = IMAGE_USER.into();
    }
    let mut env = vec![json!({"name": VISIBLE_DEVICES_ENV, "value": NO_GPU})];
    // A TCP probe is far cheaper than an exec probe, but needs a free port in the pod's own network namespace.
    let mut ports =
        spec.init_containers.iter().flatten().chain(&spec.containers).flat_map(|c| c.ports.iter().flatten());
    let probe = if spec.host_network == Some(true) || ports.any(|port| port.container_port == READINESS_PORT) {
        json!({"exec": {"command": [PROGRAM, "ready"]}, "periodSeconds": 5, "timeoutSeconds": 10, "failureThreshold": 1})
    } else {
        env.push(json!({"name": READINESS_PORT_ENV, "value": READINESS_PORT.to_string()}));
        json!({"tcpSocket": {"port": READINESS_PORT}, "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 1})
    };
    json!({
        "name": SIDECAR_CONTAINER,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "restartPolicy": "Always",
        "command": [PROGRAM, "run"],
        "env": env,
        // The hook holds the application back as a startup probe would, without waiting for a probe's next tick.
        "lifecycle": {"postStart": {"exec": {"command": [PROGRAM, "wait"]}}},
        "readinessProbe": probe,
        "resources": resources,
        "securityContext": security,
    })
}
