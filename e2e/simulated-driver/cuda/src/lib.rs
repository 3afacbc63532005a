//! `libcuda.so.1`: the C entry points, with more in [`launching`]. Each reads its pointers and leaves the rest to [`process`].
//!
//! # Safety
//! Every function asks of its pointers what the CUDA driver API asks.
#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

mod handle;
mod launching;
mod memory;
mod process;
mod ptx;
mod startup;

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::slice;

use simulated_driver::cards::CUDA_VERSION;
use simulated_driver::protocol::{CudaError, CudaResult};

use crate::handle::Handle;
use crate::process::with;

unsafe fn put<T>(out: *mut T, value: T) -> CudaResult<()> {
    if out.is_null() {
        return Err(CudaError::InvalidValue);
    }
    unsafe { out.write_unaligned(value) };
    Ok(())
}

fn non_null<T>(pointer: *const T) -> CudaResult<*const T> {
    if pointer.is_null() { Err(CudaError::InvalidValue) } else { Ok(pointer) }
}

unsafe fn text<'a>(pointer: *const c_char) -> CudaResult<&'a str> {
    unsafe { CStr::from_ptr(non_null(pointer)?) }.to_str().map_err(|_| CudaError::InvalidValue)
}

simulated_driver::export! {
    CudaError;

    fn cuInit(_flags: c_uint) { process::start() }
    fn cuDriverGetVersion(out: *mut c_int) { put(out, CUDA_VERSION) }
    fn cuGetErrorName(code: c_uint, out: *mut *const c_char) {
        put(out, CudaError::describe(code).ok_or(CudaError::InvalidValue)?.0.as_ptr())
    }
    fn cuGetErrorString(code: c_uint, out: *mut *const c_char) {
        put(out, CudaError::describe(code).ok_or(CudaError::InvalidValue)?.1.as_ptr())
    }

    fn cuDeviceGetCount(out: *mut c_int) { put(out, with(|p| Ok(p.device_count()))?) }
    fn cuDeviceGet(out: *mut c_int, device: c_int) { put(out, with(|p| p.card(device).map(|_| device))?) }
    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(out: *mut [u8; 16], device: c_int) {
        put(out, with(|p| Ok(p.card(device)?.uuid))?)
    }
    fn cuDeviceTotalMem | cuDeviceTotalMem_v2(out: *mut u64, device: c_int) {
        put(out, with(|p| Ok(p.card(device)?.bytes))?)
    }
    fn cuDeviceGetName(out: *mut u8, length: c_int, device: c_int) {
        let name = with(|p| Ok(p.card(device)?.name.clone()))?;
        let capacity = usize::try_from(length.saturating_sub(1)).map_err(|_| CudaError::InvalidValue)?;
        name.bytes().take(capacity).chain([0]).enumerate().try_for_each(|(at, byte)| put(out.wrapping_add(at), byte))
    }
    fn cuDeviceGetAttribute(out: *mut c_int, attribute: c_uint, device: c_int) {
        put(out, with(|p| p.attribute(device, attribute))?)
    }
    fn cuDeviceComputeCapability(major: *mut c_int, minor: *mut c_int, device: c_int) {
        let capability = with(|p| Ok(p.card(device)?.chip.compute_capability))?;
        put(major, capability.0).and(put(minor, capability.1))
    }

    fn cuDevicePrimaryCtxRetain(out: *mut Handle, device: c_int) { put(out, with(|p| p.retain_primary(device))?) }
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device: c_int) { with(|p| p.release_primary(device)) }
    fn cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) {
        put(active, with(|p| p.has_primary(device))?.into()).and(put(flags, 0))
    }
    fn cuCtxCreate | cuCtxCreate_v2(out: *mut Handle, _flags: c_uint, device: c_int) {
        put(out, with(|p| p.create_context(device).and_then(|context| p.push(context).map(|()| context)))?)
    }
    fn cuCtxDestroy | cuCtxDestroy_v2(context: Handle) { with(|p| p.destroy_context(context)) }
    fn cuCtxGetCurrent(out: *mut Handle) { put(out, with(|_| Ok(process::current()))?) }
    fn cuCtxSetCurrent(context: Handle) { with(|p| p.set_current(context)) }
    fn cuCtxPushCurrent | cuCtxPushCurrent_v2(context: Handle) { with(|p| p.push(context)) }
    fn cuCtxPopCurrent | cuCtxPopCurrent_v2(out: *mut Handle) {
        let context = with(|_| process::pop().ok_or(CudaError::InvalidContext))?;
        put(out, context).or(Ok(()))
    }
    fn cuCtxGetDevice(out: *mut c_int) { put(out, with(|p| p.current_device())?) }
    fn cuCtxSynchronize() { process::synchronize() }

    fn cuMemGetInfo | cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let info = with(|p| p.memory_info())?;
        put(free, info.0).and(put(total, info.1))
    }
    fn cuMemAlloc | cuMemAlloc_v2(out: *mut u64, bytes: u64) {
        non_null(out)?;
        put(out, with(|p| p.allocate(bytes))?)
    }
    fn cuMemFree | cuMemFree_v2(address: u64) { process::synchronize().and_then(|()| with(|p| p.free(address))) }
    fn cuMemcpyHtoD | cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) {
        process::on_memory(|memory| memory.write(to, slice::from_raw_parts(non_null(from).ok()?, bytes)))
    }
    fn cuMemcpyDtoH | cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) {
        process::on_memory(|memory| memory.read(from, slice::from_raw_parts_mut(non_null(to).ok()?.cast_mut(), bytes)))
    }
    fn cuMemsetD8 | cuMemsetD8_v2(to: u64, value: u8, count: u64) {
        process::on_memory(|memory| memory.fill(to, [value; 4], count))
    }
    fn cuMemsetD32 | cuMemsetD32_v2(to: u64, value: u32, count: u64) {
        process::on_memory(|memory| memory.fill(to.is_multiple_of(4).then_some(to)?, value.to_le_bytes(), count.checked_mul(4)?))
    }

    fn cuModuleLoadData(out: *mut Handle, image: *const c_char) { put(out, with(|p| p.load_module(text(image)?))?) }
    fn cuModuleUnload(module: Handle) { with(|p| p.module(module).map(drop)) }
    fn cuModuleGetFunction(out: *mut Handle, module: Handle, name: *const c_char) {
        put(out, with(|p| p.function(module, text(name)?))?)
    }
}
