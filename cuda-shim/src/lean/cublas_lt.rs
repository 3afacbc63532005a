//! Replaces cuBLASLt's choice of an algorithm and its product. Both take the target from the operation's descriptor.

#![allow(non_snake_case, reason = "the names are cuBLASLt's")]

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr,
};

use super::{
    device,
    library::{NOT_INITIALIZED, SUCCESS, Status, is_checked_version, is_refusal, real_functions, replacements},
    target::Product,
};

type Pointer = *mut c_void;
type GetAttribute = unsafe extern "C" fn(Pointer, c_int, Pointer, usize, *mut usize) -> Status;
/// `cublasLtMatmulDescOpaque_t`.
type Descriptor = MaybeUninit<[u64; 32]>;

const DESC_TRANSA: c_int = 3;
const DESC_SM_COUNT_TARGET: c_int = 15;
const LAYOUT_TYPE: c_int = 0;
const LAYOUT_ROWS: c_int = 2;
const LAYOUT_COLS: c_int = 3;
const LAYOUT_BATCH_COUNT: c_int = 5;

real_functions! {
    c"libcublasLt.so.13":
    cublasLtGetProperty(c_int, *mut c_int);
    cublasLtMatmulDescGetAttribute(Pointer, c_int, Pointer, usize, *mut usize);
    cublasLtMatmulDescSetAttribute(Pointer, c_int, *const c_void, usize);
    cublasLtMatrixLayoutGetAttribute(Pointer, c_int, Pointer, usize, *mut usize);
    cublasLtMatmulAlgoGetHeuristic(
        Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, c_int, Pointer, *mut c_int
    );
    cublasLtMatmul(
        Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer,
        Pointer, Pointer, usize, Pointer
    );
}
replacements!(cublasLtMatmulAlgoGetHeuristic, cublasLtMatmul);

/// # Safety
/// `object` is what `get` takes, or null.
unsafe fn attribute<T: Default>(get: GetAttribute, object: Pointer, attribute: c_int) -> Option<T> {
    let (mut value, mut written) = (T::default(), 0);
    // SAFETY: `get` writes at most the size that it is given.
    let read = !object.is_null()
        && unsafe { get(object, attribute, (&raw mut value).cast(), size_of::<T>(), &mut written) } == SUCCESS;
    read.then_some(value)
}

/// A copy of `operation` with the lean target, if the product should have it. The original may be in use on other
/// threads, so it is never changed.
///
/// # Safety
/// The pointers are an operation's descriptor and the layouts of its matrices A and D, or null.
unsafe fn lean_copy(real: &Real, operation: Pointer, a: Pointer, d: Pointer) -> Option<Descriptor> {
    let usable_sms = is_checked_version(real.cublasLtGetProperty).then(device::usable_sms)??;
    let (of_operation, of_layout) = (real.cublasLtMatmulDescGetAttribute, real.cublasLtMatrixLayoutGetAttribute);
    // SAFETY: as the caller promises.
    unsafe {
        let own_target: i32 = attribute(of_operation, operation, DESC_SM_COUNT_TARGET)?;
        let a_is_transposed = attribute::<i32>(of_operation, operation, DESC_TRANSA)? != 0;
        let product = Product {
            data_type: attribute(of_layout, a, LAYOUT_TYPE)?,
            m: attribute(of_layout, d, LAYOUT_ROWS)?,
            n: attribute(of_layout, d, LAYOUT_COLS)?,
            k: attribute(of_layout, a, if a_is_transposed { LAYOUT_ROWS } else { LAYOUT_COLS })?,
            batches: attribute::<u32>(of_layout, d, LAYOUT_BATCH_COUNT)?.into(),
        };
        let target = product.target(usable_sms).filter(|_| own_target == 0)?;
        let mut copy = operation.cast::<Descriptor>().read_unaligned();
        let (to, target) = (copy.as_mut_ptr().cast(), ptr::from_ref(&target).cast());
        let status = (real.cublasLtMatmulDescSetAttribute)(to, DESC_SM_COUNT_TARGET, target, size_of::<i32>());
        (status == SUCCESS).then_some(copy)
    }
}

unsafe extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Pointer,
    operation: Pointer,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    d: Pointer,
    preference: Pointer,
    requested: c_int,
    results: Pointer,
    returned: *mut c_int,
) -> Status {
    let Some(real) = &real() else { return NOT_INITIALIZED };
    // SAFETY: the arguments are the program's, for this very function.
    unsafe {
        let call = |operation| {
            (real.cublasLtMatmulAlgoGetHeuristic)(
                handle, operation, a, b, c, d, preference, requested, results, returned,
            )
        };
        let lean = lean_copy(real, operation, a, d).map(|mut copy| call(copy.as_mut_ptr().cast()));
        if lean == Some(SUCCESS) && returned.as_ref() != Some(&0) { SUCCESS } else { call(operation) }
    }
}

unsafe extern "C" fn cublasLtMatmul(
    handle: Pointer,
    operation: Pointer,
    alpha: Pointer,
    a: Pointer,
    a_layout: Pointer,
    b: Pointer,
    b_layout: Pointer,
    beta: Pointer,
    c: Pointer,
    c_layout: Pointer,
    d: Pointer,
    d_layout: Pointer,
    algorithm: Pointer,
    workspace: Pointer,
    workspace_size: usize,
    stream: Pointer,
) -> Status {
    let Some(real) = &real() else { return NOT_INITIALIZED };
    // SAFETY: the arguments are the program's, for this very function.
    unsafe {
        #[rustfmt::skip]
        let call = |operation| (real.cublasLtMatmul)(
            handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm, workspace,
            workspace_size, stream,
        );
        let lean = lean_copy(real, operation, a_layout, d_layout).map(|mut copy| call(copy.as_mut_ptr().cast()));
        lean.filter(|status| !is_refusal(*status)).unwrap_or_else(|| call(operation))
    }
}
