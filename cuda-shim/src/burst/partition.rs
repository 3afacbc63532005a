//! Makes the green context that has the limit's share of the GPU's SMs.

use std::sync::{Mutex, MutexGuard};

use crate::{
    driver::{self, DEVICE, Handle, NOT_SUPPORTED, Result, SmResource, in_context, output},
    lock,
};

const SM_RESOURCE: u32 = 1;
const DEFAULT_STREAM: u32 = 1;
/// The driver raises this to the card's smallest group.
const FEWEST_SMS: u32 = 2;

pub struct Partition {
    pub green: Handle,
    /// The same, as an ordinary context.
    pub context: Handle,
    pub primary: Handle,
    in_use: Mutex<()>,
}

impl Partition {
    /// The driver lets only one thread at a time use a green context.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        lock(&self.in_use)
    }

    /// # Safety
    /// `primary` is the primary context, and has not been destroyed.
    pub unsafe fn new(primary: Handle, percent: u32, position: u32) -> Result<Self> {
        // SAFETY: as the caller promises. `groups` has room for as many as the driver is told.
        unsafe {
            in_context(primary, || {
                let all = output(|all| driver::cuDeviceGetDevResource(DEVICE, all, SM_RESOURCE))?;
                let (mut count, least) = (all.sm_count / FEWEST_SMS, all.min_partition_size.max(FEWEST_SMS));
                let mut groups = vec![SmResource::default(); count as usize];
                let rest = output(|rest| {
                    driver::cuDevSmResourceSplitByCount(groups.as_mut_ptr(), &mut count, &all, rest, 0, least)
                })?;
                groups.truncate(count as usize);

                let size = groups.first().map(|group| group.sm_count).filter(|size| *size > 0).ok_or(NOT_SUPPORTED)?;
                let split = Split { groups: count, size, rest: rest.sm_count };
                let (chosen, with_rest) = split.choose(percent, position);
                let mut resources: Vec<_> =
                    chosen.map(|group| groups[group]).chain(with_rest.then_some(rest)).collect();
                let count = resources.len() as u32;
                let descriptor = output(|made| driver::cuDevResourceGenerateDesc(made, resources.as_mut_ptr(), count))?;
                let green = output(|green| driver::cuGreenCtxCreate(green, descriptor, DEVICE, DEFAULT_STREAM))?;
                let mut partition = Self { green, context: 0, primary, in_use: Mutex::default() };
                driver::cuCtxFromGreenCtx(&mut partition.context, green)?;
                Ok(partition)
            })
        }
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        // SAFETY: the contexts are ours, and all that uses them holds the partition.
        unsafe {
            let _ = in_context(self.context, || driver::cuCtxSynchronize());
            let _ = driver::cuGreenCtxDestroy(self.green);
        }
    }
}

/// The driver splits a card into equal groups of SMs, and a rest.
struct Split {
    groups: u32,
    size: u32,
    rest: u32,
}

impl Split {
    /// The groups, and whether the rest too, that have the most SMs within the limit. There is always one group, since
    /// thread block clusters do not fit into the rest.
    fn choose(&self, percent: u32, position: u32) -> (impl Iterator<Item = usize>, bool) {
        let allowed = (self.groups * self.size + self.rest) * percent / 100;
        let groups_in = |sms: u32| (sms / self.size).min(self.groups);
        let (alone, beside_rest) = (groups_in(allowed).max(1), groups_in(allowed.saturating_sub(self.rest)));
        let with_rest = beside_rest > 0 && beside_rest * self.size + self.rest > alone * self.size;
        let (first, groups) = ((self.groups * position + 50) / 100, self.groups);
        let count = if with_rest { beside_rest } else { alone };
        ((first..first + count).map(move |group| (group % groups) as usize), with_rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Split = Split { groups: 15, size: 8, rest: 12 };

    #[test]
    fn a_partition_has_the_most_sms_that_the_limit_and_the_cards_steps_allow() {
        let sms = |split: &Split, percent| {
            let (groups, with_rest) = split.choose(percent, 0);
            groups.count() as u32 * split.size + u32::from(with_rest) * split.rest
        };
        assert_eq!([1, 10, 13, 16, 25, 43, 50, 76, 99].map(|p| sms(&H100, p)), [8, 8, 16, 20, 32, 56, 64, 100, 124]);
        assert_eq!([1, 50, 99].map(|p| sms(&Split { groups: 27, size: 4, rest: 0 }, p)), [4, 52, 104]);
    }

    #[test]
    fn its_groups_begin_at_its_position_and_wrap_around() {
        assert_eq!(Vec::from_iter(H100.choose(25, 25).0), [4, 5, 6, 7]);
        assert_eq!(Vec::from_iter(H100.choose(25, 87).0), [13, 14, 0, 1]);
    }
}
