//! A process's device memory. It is sparse, so that a pod can fill 80 GiB on a small machine.

use std::collections::BTreeMap;

use crate::handle::Handle;

const PAGE: u64 = 4096;
/// Far from zero, so that small numbers are illegal addresses.
const FIRST_ADDRESS: u64 = 0x7000_0000_0000;

struct Allocation {
    context: Handle,
    bytes: u64,
    /// The word that fills every page that has not been written.
    background: [u8; 4],
    pages: BTreeMap<u64, Vec<u8>>,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    handed_out: u64,
}

impl Memory {
    pub fn allocated(&self, context: Handle) -> u64 {
        self.allocations.values().filter(|block| block.context == context).map(|block| block.bytes).sum()
    }

    pub fn allocate(&mut self, context: Handle, bytes: u64) -> u64 {
        let address = FIRST_ADDRESS + self.handed_out;
        self.handed_out += bytes.next_multiple_of(PAGE) + PAGE;
        self.allocations.insert(address, Allocation { context, bytes, background: [0; 4], pages: BTreeMap::new() });
        address
    }

    /// Gives the context that the allocation belonged to.
    pub fn free(&mut self, address: u64) -> Option<Handle> {
        self.allocations.remove(&address).map(|block| block.context)
    }

    pub fn free_all(&mut self, context: Handle) {
        self.allocations.retain(|_, block| block.context != context);
    }

    /// The allocation that holds the whole range, and the range's offset in it.
    fn find(&mut self, address: u64, bytes: u64) -> Option<(&mut Allocation, u64)> {
        let (start, block) = self.allocations.range_mut(..=address).next_back()?;
        ((address - start).checked_add(bytes)? <= block.bytes).then_some((block, address - start))
    }

    pub fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let (block, start) = self.find(address, into.len() as u64)?;
        for (offset, byte) in (start..).zip(into) {
            let page = block.pages.get(&(offset / PAGE));
            *byte = page.map_or(block.background[(offset % 4) as usize], |page| page[(offset % PAGE) as usize]);
        }
        Some(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let (block, start) = self.find(address, bytes.len() as u64)?;
        (start..).zip(bytes).for_each(|(offset, &byte)| block.set(offset, byte));
        Some(())
    }

    pub fn fill(&mut self, address: u64, word: [u8; 4], bytes: u64) -> Option<()> {
        let (block, start) = self.find(address, bytes)?;
        if bytes == block.bytes {
            block.background = word;
            block.pages.clear();
        } else {
            (start..start + bytes).for_each(|offset| block.set(offset, word[(offset % 4) as usize]));
        }
        Some(())
    }
}

impl Allocation {
    fn set(&mut self, offset: u64, byte: u8) {
        let page = self.pages.entry(offset / PAGE).or_insert_with(|| self.background.repeat(PAGE as usize / 4));
        page[(offset % PAGE) as usize] = byte;
    }
}
