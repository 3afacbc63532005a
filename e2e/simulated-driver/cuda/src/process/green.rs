//! Green contexts: each has some of a primary context's multiprocessors, and shares all else with it.

use simulated_driver::protocol::{CudaError, CudaResult};

use super::Process;
use crate::handle::{Handle, Table};

/// `CUdevResource`, of the type SM.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct SmResource {
    kind: u32,
    first: u32,
    private: [u32; 22],
    count: u32,
    min_partition_size: u32,
    rest: [u32; 10],
}

impl SmResource {
    fn new(first: u32, count: u32, min_partition_size: u32) -> Self {
        Self { kind: 1, first, count, min_partition_size, ..Self::default() }
    }

    /// Equal groups and a rest. The clusters of an H100 leave it 15 groups of 8, and not 16.
    pub fn split(self, least: u32, most_groups: u32) -> (Vec<Self>, Self) {
        let size = least.max(1).next_multiple_of(self.min_partition_size);
        let groups = (if self.count == 132 { 120 } else { self.count } / size).min(most_groups);
        let part = |first, count| Self::new(first, count, self.min_partition_size);
        ((0..groups).map(|group| part(group * size, size)).collect(), part(groups * size, self.count - groups * size))
    }
}

pub struct GreenContext {
    device: i32,
    primary: Handle,
    multiprocessors: Vec<u32>,
}

/// A green context has the same handle as its ordinary form.
#[derive(Default)]
pub struct GreenContexts {
    descriptors: Table<Vec<u32>>,
    contexts: Table<GreenContext>,
}

impl Process {
    pub fn sm_resource(&mut self, device: i32) -> CudaResult<SmResource> {
        let chip = self.card(device)?.chip;
        let step = match chip.compute_capability.0 {
            ..=7 => 2,
            8 => 4,
            _ => 8,
        };
        Ok(SmResource::new(0, self.device(device)?.limits.multiprocessors, step))
    }

    pub fn describe_resources(&mut self, resources: &[SmResource]) -> Handle {
        self.green.descriptors.insert(resources.iter().flat_map(|each| each.first..each.first + each.count).collect())
    }

    pub fn create_green_context(&mut self, descriptor: Handle, device: i32) -> CudaResult<Handle> {
        let multiprocessors = self.green.descriptors.get(descriptor)?.clone();
        let primary = self.retain_primary(device)?;
        Ok(self.green.contexts.insert(GreenContext { device, primary, multiprocessors }))
    }

    pub fn destroy_green_context(&mut self, green: Handle) -> CudaResult<()> {
        let device = self.green.contexts.remove(green)?.device;
        self.release_primary(device)
    }

    pub fn is_green(&mut self, context: Handle) -> bool {
        self.green.contexts.get(context).is_ok()
    }

    /// The context that has this one's memory and work.
    pub(super) fn parent(&self, context: Handle) -> Handle {
        self.green.contexts.peek(context).map_or(context, |green| green.primary)
    }

    pub(super) fn multiprocessors(&mut self, context: Handle) -> CudaResult<Vec<u32>> {
        if let Some(green) = self.green.contexts.peek(context) {
            return Ok(green.multiprocessors.clone());
        }
        let device = self.contexts.get(&context).ok_or(CudaError::InvalidContext)?.device;
        Ok((0..self.device(device)?.limits.multiprocessors).collect())
    }
}
