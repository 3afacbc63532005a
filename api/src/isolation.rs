//! Which pods may be on one GPU together. Placement and the device plugin both decide by this.

use crate::share::Isolation;

/// What isolation needs to know of a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Neighbour<'a> {
    pub namespace: &'a str,
    pub share: Option<&'a str>,
    pub isolation: Isolation,
}

impl Neighbour<'_> {
    /// Whether this pod's isolation allows `other` on its GPU. Two pods may share one if each tolerates the other.
    pub fn tolerates(self, other: Neighbour) -> bool {
        match self.isolation {
            Isolation::None => true,
            Isolation::PerNamespace => self.namespace == other.namespace,
            Isolation::PerShare => self.namespace == other.namespace && self.share == other.share,
        }
    }
}
