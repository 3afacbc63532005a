//! Chooses whole GPUs for a pod's containers: those of one container are of one model, and joined by NVLink where
//! possible. Placement and the device plugin both choose by this.

use std::cmp::Reverse;

/// A GPU that is free.
#[derive(Clone, Copy, Debug)]
pub struct FreeGpu<'a> {
    pub index: u32,
    pub model: &'a str,
    /// By index.
    pub nvlink_peers: &'a [u32],
}

#[derive(Debug, Default, PartialEq)]
pub struct Choice {
    /// Positions in the list of free GPUs: the first container's, then the second's, and so on.
    pub positions: Vec<usize>,
    /// The pairs of one container's GPUs that have no NVLink between them.
    pub unlinked_pairs: usize,
}

/// `counts` has the number of GPUs of each container. Among equally good choices, GPUs early in `free` win.
pub fn choose(free: &[FreeGpu], counts: &[u32]) -> Option<Choice> {
    // The largest containers go first, because a single GPU can be of any model that is left.
    let mut order: Vec<_> = (0..counts.len()).collect();
    order.sort_by_key(|container| Reverse(counts[*container]));
    let sizes: Vec<_> = order.iter().map(|container| counts[*container] as usize).collect();
    let mut sets: Vec<_> = order.into_iter().zip(sets_for(free, &Vec::from_iter(0..free.len()), &sizes)?).collect();
    sets.sort();
    let unlinked_pairs = sets.iter().map(|(_, set)| unlinked_pairs(free, set)).sum();
    Some(Choice { positions: sets.into_iter().flat_map(|(_, set)| set).collect(), unlinked_pairs })
}

/// One set out of `left` for each of `sizes`. If the later ones cannot be had, the first tries another model.
fn sets_for(free: &[FreeGpu], left: &[usize], sizes: &[usize]) -> Option<Vec<Vec<usize>>> {
    if sizes.iter().all(|size| *size == 1) {
        return Some(left.get(..sizes.len())?.iter().map(|position| vec![*position]).collect());
    }
    let mut options: Vec<_> = left.iter().filter_map(|first| grow(free, left, *first, sizes[0])).collect();
    options.sort_by_cached_key(|set| unlinked_pairs(free, set));
    let mut tried = Vec::new();
    options.into_iter().find_map(|set| {
        let model = free[set[0]].model;
        (!tried.contains(&model)).then(|| tried.push(model))?;
        let rest: Vec<_> = left.iter().copied().filter(|position| !set.contains(position)).collect();
        let later = sets_for(free, &rest, &sizes[1..])?;
        Some([vec![set], later].concat())
    })
}

/// Starts from `first`, and each time adds the GPU of its model that has the most links to those chosen.
fn grow(free: &[FreeGpu], left: &[usize], first: usize, size: usize) -> Option<Vec<usize>> {
    let mut set = vec![first];
    while set.len() < size {
        let others = left.iter().filter(|other| free[**other].model == free[first].model && !set.contains(other));
        set.push(*others.min_by_key(|other| missing_links(free, **other, &set))?);
    }
    Some(set)
}

fn missing_links(free: &[FreeGpu], gpu: usize, others: &[usize]) -> usize {
    others.iter().filter(|other| !free[gpu].nvlink_peers.contains(&free[**other].index)).count()
}

fn unlinked_pairs(free: &[FreeGpu], set: &[usize]) -> usize {
    (0..set.len()).map(|at| missing_links(free, set[at], &set[..at])).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(gpus: &[(&str, &[u32])], counts: &[u32]) -> Option<(Vec<usize>, usize)> {
        let free: Vec<_> =
            (0..).zip(gpus).map(|(index, &(model, nvlink_peers))| FreeGpu { index, model, nvlink_peers }).collect();
        choose(&free, counts).map(|choice| (choice.positions, choice.unlinked_pairs))
    }

    #[test]
    fn one_container_gets_one_model_and_two_containers_may_differ() {
        let mixed: [(_, &[u32]); 3] = [("L4", &[]), ("H100", &[]), ("L4", &[])];
        assert_eq!(chosen(&mixed, &[2]), Some((vec![0, 2], 1)));
        assert_eq!(chosen(&mixed, &[1, 2]), Some((vec![1, 0, 2], 1)));
        assert_eq!(chosen(&mixed, &[1, 1, 1]), Some((vec![0, 1, 2], 0)));
        assert_eq!(chosen(&mixed, &[3]), None);
    }

    #[test]
    fn a_bridged_pair_wins_over_earlier_gpus() {
        assert_eq!(chosen(&[("A", &[9]), ("A", &[3]), ("A", &[]), ("A", &[1])], &[2]), Some((vec![1, 3], 0)));
    }

    #[test]
    fn a_container_takes_another_model_if_that_lets_the_others_fit() {
        let gpus = ["A", "A", "A", "A", "B", "B", "B"].map(|model| (model, &[][..]));
        assert_eq!(chosen(&gpus, &[3, 2, 2]).unwrap().0, [4, 5, 6, 0, 1, 2, 3]);
    }
}
