//! What a pod needs of a node apart from GPUs. The scheduler decides that for a pod that exists. For a replacement that
//! does not exist yet, this repeats the scheduler's simple rules, and notes where a pod has others.

use std::collections::BTreeMap;

use gpushare_api::{names::EVICTION_MARKER_RESOURCE, pod, quantity::millis};
use k8s_openapi::{
    api::core::v1::{
        Container, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodAffinityTerm, Taint, Toleration, Volume,
    },
    apimachinery::pkg::api::resource::Quantity,
};

const MILLIBYTES_PER_MIB: u64 = 1000 << 20;

/// Amounts of the resources that every node has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostResources {
    millicores: i64,
    memory_mib: i64,
    pods: i64,
}

impl HostResources {
    pub fn allocatable(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        let amount = |resource, unit: u64| (millis(list, resource).unwrap_or(0) / unit) as i64;
        Self {
            millicores: amount("cpu", 1),
            memory_mib: amount("memory", MILLIBYTES_PER_MIB),
            pods: amount("pods", 1000),
        }
    }

    pub fn requested_by(pod: &Pod) -> Self {
        let spec = pod.spec.as_ref();
        let total = |resource, unit: u64| {
            let amount = |list: Option<&BTreeMap<String, Quantity>>| {
                u32::try_from(millis(list, resource).unwrap_or(0).div_ceil(unit)).unwrap_or(u32::MAX)
            };
            let of_container = |c: &Container| amount(c.resources.as_ref().and_then(|all| all.requests.as_ref()));
            let of_pod = amount(spec.and_then(|spec| spec.resources.as_ref()?.requests.as_ref()));
            let overhead = amount(spec.and_then(|spec| spec.overhead.as_ref()));
            i64::from(pod::peak(pod, of_container).max(of_pod)) + i64::from(overhead)
        };
        Self { millicores: total("cpu", 1), memory_mib: total("memory", MILLIBYTES_PER_MIB), pods: 1 }
    }

    pub fn plus(self, times: i64, other: Self) -> Self {
        Self {
            millicores: self.millicores + times * other.millicores,
            memory_mib: self.memory_mib + times * other.memory_mib,
            pods: self.pods + times * other.pods,
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.millicores >= other.millicores && self.memory_mib >= other.memory_mib && self.pods >= other.pods
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    pub requests: HostResources,
    node_selector: BTreeMap<String, String>,
    /// The node must match one of these.
    node_affinity: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
    /// It needs something that its own node is known to have, and that another may lack: a volume, a port, a resource
    /// that is not counted here, or the absence of certain pods.
    pub needs_own_node: bool,
    /// It must be near or apart from other pods in a way that may no longer hold even on its own node.
    pub depends_on_other_pods: bool,
}

impl Constraints {
    pub fn of(pod: &Pod, whole_resource: &str) -> Self {
        let Some(spec) = &pod.spec else { return Self::default() };
        let affinity = spec.affinity.as_ref();
        let node_affinity = affinity
            .and_then(|a| a.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.clone());
        let pod_affinity = affinity
            .and_then(|a| a.pod_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref());
        let mut spread = spec.topology_spread_constraints.iter().flatten();
        Self {
            requests: HostResources::requested_by(pod),
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            node_affinity: node_affinity.map(|selector| selector.node_selector_terms),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            needs_own_node: !spec.volumes.iter().flatten().all(is_on_every_node)
                || pod::containers(pod).any(|container| needs_more_of_its_node(container, whole_resource))
                || spec.resource_claims.iter().flatten().next().is_some()
                || !anti_affinity(pod).is_empty(),
            depends_on_other_pods: pod_affinity.is_some_and(|terms| !terms.is_empty())
                || spread.any(|constraint| constraint.when_unsatisfiable == "DoNotSchedule"),
        }
    }

    pub fn selects(&self, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let matches = |term: &NodeSelectorTerm| {
            let on_labels = term.match_expressions.iter().flatten();
            let on_labels = on_labels.map(|rule| holds(rule, labels.get(&rule.key).map(String::as_str)));
            // The only field that a term can name is the node's name. An empty term matches no node.
            let mut results =
                on_labels.chain(term.match_fields.iter().flatten().map(|rule| holds(rule, Some(node)))).peekable();
            results.peek().is_some() && results.all(|result| result)
        };
        self.node_selector.iter().all(|(name, value)| labels.get(name) == Some(value))
            && self.node_affinity.as_ref().is_none_or(|terms| terms.iter().any(matches))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let is_any_or =
            |field: &Option<String>, wanted: &str| field.as_deref().is_none_or(|own| ["", wanted].contains(&own));
        self.tolerations.iter().any(|toleration| {
            is_any_or(&toleration.key, &taint.key)
                && is_any_or(&toleration.effect, &taint.effect)
                && (toleration.operator.as_deref() == Some("Exists")
                    || (is_any_or(&toleration.operator, "Equal") && text(&toleration.value) == text(&taint.value)))
        })
    }
}

/// The pod's required anti-affinity.
pub(super) fn anti_affinity(pod: &Pod) -> &[PodAffinityTerm] {
    let rules = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.as_ref());
    rules.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.as_deref()).unwrap_or_default()
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let numbers = || value?.parse::<i64>().ok().zip(values.first()?.parse::<i64>().ok());
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn is_on_every_node(volume: &Volume) -> bool {
    let Volume { empty_dir, config_map, secret, projected, downward_api, image, nfs, .. } = volume;
    empty_dir.is_some()
        || config_map.is_some()
        || secret.is_some()
        || projected.is_some()
        || downward_api.is_some()
        || image.is_some()
        || nfs.is_some()
}

fn needs_more_of_its_node(container: &Container, whole_resource: &str) -> bool {
    let is_counted = |resource: &String| {
        ["cpu", "memory", whole_resource, EVICTION_MARKER_RESOURCE].contains(&resource.as_str())
            || resource.starts_with("gpushare.dev/")
    };
    let mut requested =
        container.resources.iter().flat_map(|resources| resources.requests.iter().flat_map(BTreeMap::keys));
    !requested.all(is_counted)
        || container.ports.iter().flatten().any(|port| port.host_port.is_some_and(|port| port > 0))
}
