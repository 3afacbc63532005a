//! Mentions the GPUs that an administrator has cordoned, drained or reserved, and finds the containers that such a GPU
//! keeps from starting.

use gpushare_api::{gpu_settings::GpuSettings, node::Gpu};

use super::finding::{Check, Finding};

pub fn check(gpu: &Gpu, settings: &GpuSettings) -> Vec<Finding> {
    let (check, index) = (Check::Gpus, gpu.index);
    let closed = match gpu.tenants.iter().filter(|tenant| tenant.blocked.is_none()).count() {
        0 if settings.drain => Some("is drained".into()),
        left if settings.drain => Some(format!("is being drained, with {left} container(s) left")),
        _ => settings.cordoned.then(|| "is cordoned".to_owned()),
    };
    let closed = closed.map(|state| format!("GPU {index} {state}, and takes no new pods until it is uncordoned"));
    let reserved =
        settings.reserved_for.as_ref().map(|team| format!("GPU {index} is reserved for the namespace {team}"));
    let blocked = gpu.tenants.iter().filter_map(|tenant| {
        let message = format!("pod {}/{}: {}", tenant.namespace, tenant.pod, tenant.blocked.as_ref()?);
        Some(check.warning("Blocked", message, "do as that says"))
    });
    closed.into_iter().chain(reserved).map(|message| check.ok(message)).chain(blocked).collect()
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::Tenant;

    use super::{super::finding::Outcome, *};

    #[test]
    fn a_setting_is_information_and_a_blocked_container_is_a_warning() {
        let said = |blocked: Option<&str>, settings| {
            let gpu = Gpu {
                tenants: vec![Tenant { blocked: blocked.map(Into::into), ..Tenant::default() }],
                ..Gpu::default()
            };
            check(&gpu, &settings).into_iter().map(|finding| (finding.status, finding.message)).collect::<Vec<_>>()
        };
        assert_eq!(said(None, GpuSettings::default()), []);
        let found =
            said(Some("it is kept"), GpuSettings { drain: true, reserved_for: Some("a".into()), ..Default::default() });
        let expected = [(Outcome::Ok, "is drained"), (Outcome::Ok, "namespace a"), (Outcome::Warning, "it is kept")];
        assert_eq!(found.len(), expected.len());
        for ((status, message), (wanted, words)) in found.iter().zip(expected) {
            assert!(*status == wanted && message.contains(words), "{message}");
        }
    }
}
