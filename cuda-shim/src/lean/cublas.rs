//! Replaces cuBLAS's matrix products. They take the target from the handle, so it is set for the length of one call.

#![allow(non_snake_case, reason = "the names are cuBLAS's")]

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    sync::{Mutex, MutexGuard},
};

use super::{
    device,
    library::{NOT_INITIALIZED, SUCCESS, Status, is_checked_version, is_refusal, real_functions, replacements},
    target::{FP16, FP32, Product},
};
use crate::lock;

type Pointer = *mut c_void;

/// Threads may share a handle, and one's product must not run with the target of another's. Locks are never freed:
/// the next handle at the same address reuses one.
fn lock_handle(handle: Pointer) -> MutexGuard<'static, ()> {
    static LOCKS: Mutex<BTreeMap<usize, &Mutex<()>>> = Mutex::new(BTreeMap::new());
    let of_handle = *lock(&LOCKS).entry(handle.addr()).or_insert_with(|| Box::leak(Box::default()));
    lock(of_handle)
}

/// # Safety
/// `handle` is a cuBLAS handle, or null.
unsafe fn with_target(real: &Real, handle: Pointer, product: Product, call: impl Fn() -> Status) -> Status {
    let Some(usable_sms) = is_checked_version(real.cublasGetProperty).then(device::usable_sms).flatten() else {
        return call();
    };
    let _lock = lock_handle(handle);
    let mut own_target = 0;
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(target) = product.target(usable_sms)
            && (real.cublasGetSmCountTarget)(handle, &mut own_target) == SUCCESS
            && own_target == 0
            && (real.cublasSetSmCountTarget)(handle, target) == SUCCESS
        {
            let status = call();
            // Another thread may have set a target of its own meanwhile.
            if (real.cublasGetSmCountTarget)(handle, &mut own_target) != SUCCESS || own_target == target {
                (real.cublasSetSmCountTarget)(handle, 0);
            }
            if !is_refusal(status) {
                return status;
            }
        }
    }
    call()
}

/// Each line gives a function's arguments after `handle, transa, transb, m, n, k`, then its data type and batch count.
macro_rules! products {
    ($($name:ident($($argument:ident: $type:ty),*) => $data_type:expr, $batches:expr;)*) => {
        real_functions! {
            c"libcublas.so.13":
            cublasGetProperty(c_int, *mut c_int);
            cublasGetSmCountTarget(Pointer, *mut c_int);
            cublasSetSmCountTarget(Pointer, c_int);
            $($name(Pointer, c_int, c_int, c_int, c_int, c_int, $($type),*);)*
        }
        replacements!($($name),*);

        $(unsafe extern "C" fn $name(
            handle: Pointer, transa: c_int, transb: c_int, m: c_int, n: c_int, k: c_int, $($argument: $type),*
        ) -> Status {
            let Some(real) = &real() else { return NOT_INITIALIZED };
            let size = |size: c_int| u64::from(size.unsigned_abs());
            let product = Product { data_type: $data_type, m: size(m), n: size(n), k: size(k), batches: size($batches) };
            // SAFETY: the arguments are the program's, for this very function.
            unsafe { with_target(real, handle, product, || (real.$name)(handle, transa, transb, m, n, k, $($argument),*)) }
        })*
    };
}

products! {
    cublasSgemm_v2(
        alpha: Pointer, a: Pointer, lda: c_int, b: Pointer, ldb: c_int, beta: Pointer, c: Pointer, ldc: c_int
    ) => FP32, 1;
    cublasHgemm(
        alpha: Pointer, a: Pointer, lda: c_int, b: Pointer, ldb: c_int, beta: Pointer, c: Pointer, ldc: c_int
    ) => FP16, 1;
    cublasSgemmEx(
        alpha: Pointer, a: Pointer, a_type: u32, lda: c_int, b: Pointer, b_type: u32, ldb: c_int,
        beta: Pointer, c: Pointer, c_type: u32, ldc: c_int
    ) => a_type, 1;
    cublasGemmEx(
        alpha: Pointer, a: Pointer, a_type: u32, lda: c_int, b: Pointer, b_type: u32, ldb: c_int,
        beta: Pointer, c: Pointer, c_type: u32, ldc: c_int, compute_type: c_int, algorithm: c_int
    ) => a_type, 1;
    cublasSgemmStridedBatched(
        alpha: Pointer, a: Pointer, lda: c_int, a_stride: i64, b: Pointer, ldb: c_int, b_stride: i64,
        beta: Pointer, c: Pointer, ldc: c_int, c_stride: i64, batches: c_int
    ) => FP32, batches;
    cublasHgemmStridedBatched(
        alpha: Pointer, a: Pointer, lda: c_int, a_stride: i64, b: Pointer, ldb: c_int, b_stride: i64,
        beta: Pointer, c: Pointer, ldc: c_int, c_stride: i64, batches: c_int
    ) => FP16, batches;
    cublasGemmStridedBatchedEx(
        alpha: Pointer, a: Pointer, a_type: u32, lda: c_int, a_stride: i64,
        b: Pointer, b_type: u32, ldb: c_int, b_stride: i64,
        beta: Pointer, c: Pointer, c_type: u32, ldc: c_int, c_stride: i64,
        batches: c_int, compute_type: c_int, algorithm: c_int
    ) => a_type, batches;
}
