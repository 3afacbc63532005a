//! The handles that the library gives to its callers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use simulated_driver::protocol::{CudaError, CudaResult};

/// A context, module, stream or the like, as the caller holds it; never zero.
pub type Handle = u64;

/// Above those of contexts, modules and functions.
pub fn next() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Table<T> {
    objects: BTreeMap<Handle, Option<T>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new() }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, object: T) -> Handle {
        let handle = next();
        self.objects.insert(handle, Some(object));
        handle
    }

    /// A real driver's handle is a pointer, so using one that was destroyed may crash the process. Here it always does.
    pub fn get(&mut self, handle: Handle) -> CudaResult<&mut T> {
        let object = self.objects.get_mut(&handle).ok_or(CudaError::InvalidHandle)?;
        Ok(object.as_mut().expect("the handle is used after it was destroyed"))
    }

    pub fn peek(&self, handle: Handle) -> Option<&T> {
        self.objects.get(&handle)?.as_ref()
    }

    pub fn remove(&mut self, handle: Handle) -> CudaResult<T> {
        self.get(handle)?;
        self.objects.insert(handle, None).flatten().ok_or(CudaError::InvalidHandle)
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.objects.values_mut().for_each(|object| drop(object.take_if(|object| !keep(object))));
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (Handle, &mut T)> {
        self.objects.iter_mut().filter_map(|(handle, object)| Some((*handle, object.as_mut()?)))
    }
}
