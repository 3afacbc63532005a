//! Chooses between NVIDIA's runtime and CDI, from the facts of a node. Nothing here does I/O.

use super::{
    cdi::{self, MANAGEMENT_KIND, Spec},
    container_runtime::ContainerRuntime,
    plan::Method,
    toolkit::Toolkit,
};
use crate::config::Injection;

/// NVIDIA's runtime makes a CDI device of this kind when a container asks for it.
const GENERATED_DEVICE: &str = "runtime.nvidia.com/gpu=";
/// Assumed where the container runtime does not say which program it runs.
const PACKAGED_RUNTIME: &str = "/usr/bin/nvidia-container-runtime";

pub struct Facts<'a> {
    /// `None` if it has never answered.
    pub runtime: Option<&'a ContainerRuntime>,
    /// What admission gives GPU pods.
    pub runtime_class: Option<&'a str>,
    /// The settings of the NVIDIA runtime at a path.
    pub toolkit: &'a dyn Fn(&str) -> Toolkit,
    pub specs: &'a [Spec],
    pub cdi_kind: &'a str,
    pub uuids: Vec<&'a str>,
}

/// A method against which nothing is known.
struct Candidate {
    method: Method,
    /// The container runtime has confirmed its own part.
    is_certain: bool,
}

/// `None` leaves it to mounts, which work on any node. `Auto` takes a method that is certain to work. One that the
/// administrator has chosen is refused only if it is certain to fail.
pub fn choose(wanted: Injection, facts: &Facts) -> Result<Option<Method>, String> {
    let (name, candidate) = match wanted {
        Injection::Auto => {
            let certain = [runtime(facts), cdi(facts)].into_iter().flatten().find(|candidate| candidate.is_certain);
            // An administrator who gives GPU pods NVIDIA's class expects all that its runtime injects.
            let has_nvidias_class = facts.runtime_class.is_some_and(|class| class.contains("nvidia"));
            let named = runtime(facts).ok().filter(|_| has_nvidias_class);
            return Ok(certain.or(named).map(|candidate| candidate.method));
        }
        Injection::Mounts => return Ok(None),
        Injection::Runtime => ("Runtime", runtime(facts)),
        Injection::Cdi => ("CDI", cdi(facts)),
    };
    let explain = |why| format!("the chart's driver.injection is {name}, but {why}, or set driver.injection to Auto");
    candidate.map(|candidate| Some(candidate.method)).map_err(explain)
}

fn runtime(facts: &Facts) -> Result<Candidate, String> {
    let program = nvidia_program(facts)?;
    let toolkit = (facts.toolkit)(program.unwrap_or(PACKAGED_RUNTIME));
    if !toolkit.reads_variable {
        return Err("NVIDIA's runtime ignores NVIDIA_VISIBLE_DEVICES: turn on its setting \
                    accept-nvidia-visible-devices-envvar-when-unprivileged"
            .into());
    }
    let resolves_uuids = toolkit.cdi_kind.is_none_or(|kind| device_specs(facts, &kind).is_ok());
    let prefix = if resolves_uuids { "" } else { GENERATED_DEVICE };
    Ok(Candidate { method: Method::Runtime { prefix }, is_certain: program.is_some() })
}

/// The NVIDIA runtime that runs GPU pods, or `None` if it is not known which program does.
fn nvidia_program<'a>(facts: &Facts<'a>) -> Result<Option<&'a str>, String> {
    let Some(handlers) = facts.runtime.and_then(|runtime| runtime.handlers.as_ref()) else { return Ok(None) };
    let is_nvidias = |program: &str| program.contains("nvidia");
    let Some((nvidias, _)) = handlers.programs.iter().find(|(_, program)| is_nvidias(program)) else {
        return Err("containerd has no NVIDIA runtime: install NVIDIA's container toolkit".into());
    };
    let handler = facts.runtime_class.unwrap_or(&handlers.default);
    match handlers.programs.get(handler) {
        Some(program) if is_nvidias(program) => Ok(Some(program)),
        // Pods may name the class themselves.
        Some(_) if facts.runtime_class.is_none() => Ok(None),
        Some(_) => Err(format!(
            "GPU pods run with containerd's handler {handler}, which is not NVIDIA's: set workloads.runtimeClassName \
             to the class of the handler {nvidias}"
        )),
        // A RuntimeClass need not have its handler's name.
        None => Ok(None),
    }
}

fn cdi(facts: &Facts) -> Result<Candidate, String> {
    if facts.runtime.is_some_and(|runtime| !runtime.has_cdi) {
        return Err("containerd has CDI off: set enable_cdi in its configuration".into());
    }
    let management = facts.specs.iter().rfind(|spec| spec.kind == MANAGEMENT_KIND && spec.missing_file.is_none());
    let (method, specs) = match (device_specs(facts, facts.cdi_kind), management) {
        (Ok(specs), _) => (Method::Cdi { kind: facts.cdi_kind.into() }, specs),
        (Err(_), Some(management)) => (Method::DriverSpec(cdi::driver_spec(management)), vec![management]),
        (Err(why), None) => return Err(format!("{why}: run `nvidia-ctk cdi generate` on the node")),
    };
    let reads_them = |runtime: &ContainerRuntime| !runtime.has_early_cdi || specs.iter().all(|s| s.has_early_version());
    Ok(Candidate { method, is_certain: !specs.is_empty() && facts.runtime.is_some_and(reads_them) })
}

/// For each GPU, the spec that has a working device of this kind for it.
fn device_specs<'a>(facts: &Facts<'a>, kind: &str) -> Result<Vec<&'a Spec>, String> {
    facts.uuids.iter().map(|uuid| cdi::resolve(facts.specs, kind, uuid)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::container_runtime::Handlers, *};

    /// Chooses on a node with two GPUs, which has what these words say.
    fn on(node: &str, wanted: Injection) -> String {
        let has = |word| node.split(' ').any(|own| own == word);
        let spec = |kind: &str, devices: &[&str]| Spec {
            kind: kind.into(),
            devices: devices.iter().map(|name| (name.to_string(), None)).collect(),
            content: json!({"cdiVersion": if has("new-spec") { "0.7.0" } else { "0.5.0" }}),
            missing_file: has("stale").then(|| "/libcuda.so.570".into()),
            ..Spec::default()
        };
        let specs = [
            has("spec").then(|| spec("nvidia.com/gpu", &["0", "GPU-0", "GPU-1"])),
            has("half-spec").then(|| spec("nvidia.com/gpu", &["GPU-0"])),
            has("management").then(|| spec(MANAGEMENT_KIND, &["all"])),
        ];
        let mut programs = vec![("runc".into(), String::new())];
        programs.extend((has("handler") || has("default")).then(|| ("nvidia".into(), PACKAGED_RUNTIME.into())));
        let default = if has("default") { "nvidia" } else { "runc" }.into();
        let handlers = (!has("cri-o")).then(|| Handlers { default, programs: programs.into_iter().collect() });
        let runtime = ContainerRuntime {
            has_cdi: has("cdi"),
            has_early_cdi: has("1.7"),
            handlers,
            ..ContainerRuntime::default()
        };
        let kind = if has("management") { MANAGEMENT_KIND } else { "nvidia.com/gpu" };
        let facts = Facts {
            runtime: (!has("silent")).then_some(&runtime),
            runtime_class: [("class", "nvidia"), ("other-class", "gpu"), ("runc-class", "runc")]
                .into_iter()
                .find_map(|(word, class)| has(word).then_some(class)),
            toolkit: &|_| Toolkit { reads_variable: !has("locked"), cdi_kind: has("mode-cdi").then(|| kind.into()) },
            specs: &Vec::from_iter(specs.into_iter().flatten()),
            cdi_kind: "nvidia.com/gpu",
            uuids: if has("no-gpu") { vec![] } else { vec!["GPU-0", "GPU-1"] },
        };
        match choose(wanted, &facts) {
            Ok(Some(Method::Runtime { prefix })) => format!("{prefix}UUID"),
            Ok(Some(Method::Cdi { .. })) => "node's spec".into(),
            Ok(Some(Method::DriverSpec(_))) => "own spec".into(),
            Ok(Some(Method::Mounts(_)) | None) => "mounts".into(),
            Err(why) => why,
        }
    }

    #[test]
    fn auto_takes_what_is_certain_to_work_or_what_the_runtime_class_names() {
        for (node, method) in [
            ("default", "UUID"),
            ("default cdi spec", "UUID"),
            ("default mode-cdi spec", "UUID"),
            ("default locked", "mounts"),
            ("default locked cdi spec", "node's spec"),
            ("handler", "mounts"),
            ("handler class", "UUID"),
            ("handler other-class", "mounts"),
            ("handler cdi spec", "node's spec"),
            ("handler spec", "mounts"),
            ("cdi spec stale", "mounts"),
            ("cdi half-spec", "mounts"),
            ("handler mode-cdi cdi management", "own spec"),
            ("handler mode-cdi cdi management class", "runtime.nvidia.com/gpu=UUID"),
            ("cdi management", "own spec"),
            ("cdi management stale", "mounts"),
            ("cri-o cdi management", "own spec"),
            ("silent spec", "mounts"),
            ("cri-o cdi class", "UUID"),
            ("class", "mounts"),
            ("cdi no-gpu", "mounts"),
            ("cdi spec new-spec", "node's spec"),
            ("1.7 cdi spec", "node's spec"),
            ("1.7 cdi spec new-spec", "mounts"),
        ] {
            assert_eq!(on(node, Injection::Auto), method, "{node}");
        }
    }

    #[test]
    fn a_chosen_method_is_refused_only_if_it_is_certain_to_fail() {
        for (wanted, node, outcome) in [
            (Injection::Runtime, "", "containerd has no NVIDIA runtime"),
            (Injection::Runtime, "handler runc-class", "set workloads.runtimeClassName"),
            (Injection::Runtime, "handler", "UUID"),
            (Injection::Runtime, "default locked", "ignores NVIDIA_VISIBLE_DEVICES"),
            (Injection::Runtime, "handler other-class", "UUID"),
            (Injection::Runtime, "cri-o", "UUID"),
            (Injection::Cdi, "spec", "containerd has CDI off"),
            (Injection::Cdi, "cdi half-spec", "no CDI spec has the device nvidia.com/gpu=GPU-1"),
            (Injection::Cdi, "cdi spec stale", "libcuda.so.570"),
            (Injection::Cdi, "silent spec", "node's spec"),
            (Injection::Mounts, "default cdi spec", "mounts"),
        ] {
            assert!(on(node, wanted).contains(outcome), "{node}: {}", on(node, wanted));
        }
    }
}
