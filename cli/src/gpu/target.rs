//! One GPU, as the command line names it.

use std::{fmt, str::FromStr};

use gpushare_api::{GpuNode, node::Gpu};
use kube::ResourceExt;

use crate::cluster;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub node: String,
    pub index: u32,
}

impl Target {
    pub fn find<'a>(&self, node: &'a GpuNode) -> Option<&'a Gpu> {
        node.status.as_ref()?.gpus.iter().find(|gpu| gpu.index == self.index)
    }
}

impl FromStr for Target {
    type Err = &'static str;

    /// Also accepts `node-1/gpu0`, which a share's status prints.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write a node and a GPU's index on it, such as node-1/0: `kubectl gpushare top` shows them";
        let (node, index) = text.split_once('/').ok_or(FORM)?;
        let index = index.strip_prefix("gpu").unwrap_or(index).parse().map_err(|_| FORM)?;
        Ok(Self { node: cluster::name(node)?, index })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.index)
    }
}

/// The node's GPUs, as the command line names them.
pub fn names(node: &GpuNode) -> Vec<String> {
    let gpus = node.status.iter().flat_map(|status| &status.gpus);
    gpus.map(|gpu| Target { node: node.name_any(), index: gpu.index }.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_a_node_and_an_index() {
        for text in ["node-1.a/3", "node-1.a/gpu3"] {
            assert_eq!(text.parse(), Ok(Target { node: "node-1.a".into(), index: 3 }));
        }
        for text in ["node-1", "node-1/", "/0", "node-1/gpu", "node-1/-1", "node/node-1/0", "../0", "a?b/0"] {
            assert!(text.parse::<Target>().is_err(), "{text:?}");
        }
    }
}
