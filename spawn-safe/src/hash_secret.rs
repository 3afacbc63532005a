//! Gives a restarted child the hash secret of the interpreter that it replaces, so that strings keep their hashes.
//!
//! Python has no setting for that: `PYTHONHASHSEED` cannot express a random secret. But it allocates memory between
//! drawing its secret and hashing its first string, so an allocator of ours is in place until then.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use crate::weak;

const SECRET_BYTES: usize = 24;
const RAW_DOMAIN: c_int = 0;

/// Python's `PyMemAllocatorEx`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Allocator {
    context: *mut c_void,
    malloc: Option<unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void>,
    calloc_realloc_free: [usize; 3],
}

type Access = Option<unsafe extern "C" fn(c_int, *mut Allocator)>;

weak!(gpushare_hash_secret: *mut [u8; SECRET_BYTES] = "_Py_HashSecret");
weak!(gpushare_get_allocator: Access = "PyMem_GetAllocator");
weak!(gpushare_set_allocator: Access = "PyMem_SetAllocator");

static mut SECRET: [u8; SECRET_BYTES] = [0; SECRET_BYTES];
static mut ORIGINAL: Allocator = Allocator { context: ptr::null_mut(), malloc: None, calloc_realloc_free: [0; 3] };

/// Does nothing unless `GPUSHARE_HASH_SECRET` holds a secret, in hexadecimal.
///
/// # Safety
/// Only before Python starts, while the process has one thread.
pub unsafe fn inherit() {
    // SAFETY: nothing else uses the environment, the statics or Python's allocator yet.
    unsafe {
        let text = libc::getenv(c"GPUSHARE_HASH_SECRET".as_ptr());
        let (Some(get), Some(set), false) = (gpushare_get_allocator, gpushare_set_allocator, text.is_null()) else {
            return;
        };
        let mut secret = [0; SECRET_BYTES];
        for (byte, digits) in secret.iter_mut().zip(CStr::from_ptr(text).to_bytes().as_chunks::<2>().0) {
            let [high, low] = digits.map(|digit| (digit & 0xf) + if digit > b'9' { 9 } else { 0 });
            *byte = high << 4 | low;
        }
        if secret != [0; SECRET_BYTES] && !gpushare_hash_secret.is_null() {
            SECRET = secret;
            get(RAW_DOMAIN, &raw mut ORIGINAL);
            set(RAW_DOMAIN, &mut Allocator { malloc: Some(malloc), ..ORIGINAL });
        }
    }
}

unsafe extern "C" fn malloc(context: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: Python has one thread until long after this has put its own allocator back.
    unsafe {
        if let (true, Some(set)) = (*gpushare_hash_secret != [0; SECRET_BYTES], gpushare_set_allocator) {
            *gpushare_hash_secret = SECRET;
            set(RAW_DOMAIN, &raw mut ORIGINAL);
        }
        ORIGINAL.malloc.map_or(ptr::null_mut(), |original| original(context, size))
    }
}
