//! Points the loaded files' calls at our replacements.
//!
//! A call is redirected only if it leads to the very function that we would call in turn. So other copies of cuBLAS, and
//! other libraries' hooks, keep their callers. Calls to `dlsym` are redirected for two reasons: programs look cuBLAS up
//! that way, and it follows nearly every `dlopen`, which is when there are new files to redirect.
//!
//! `dlsym` may be called by an allocator, a constructor or a destructor. So nothing here allocates, opens a library or
//! runs a library's code.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    ops::ControlFlow::{Break, Continue},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{cublas, cublas_lt, device};
use crate::{
    elf::{self, File},
    fork,
};

type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

#[derive(Clone, Copy)]
pub struct Replacement {
    pub name: &'static str,
    pub real: usize,
    pub ours: usize,
}

fn replacements() -> impl Iterator<Item = Replacement> {
    let [real, ours] = [libc::dlsym as Lookup, dlsym].map(|function| function as usize);
    cublas::replacements().chain(cublas_lt::replacements()).chain([Replacement { name: "dlsym", real, ours }])
}

fn replacement(name: &CStr) -> Option<Replacement> {
    let name = name.to_bytes();
    let may_be_ours = name.starts_with(b"cublas") || name == b"dlsym";
    may_be_ours.then(|| replacements().find(|each| each.name.as_bytes() == name))?
}

/// What `dlsym` finds for `RTLD_NEXT` and `RTLD_DEFAULT` depends on its return address, so this jumps and does not call.
#[unsafe(naked)]
unsafe extern "C" fn dlsym(_handle: *mut c_void, _name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        // The third push aligns the stack.
        "push rdi; push rsi; push rax",
        ".cfi_adjust_cfa_offset 24",
        "call {}",
        "pop rcx; pop rsi; pop rdi",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        sym choose_lookup,
    )
}

unsafe extern "C" fn choose_lookup(handle: *mut c_void, name: *const c_char) -> Lookup {
    if fork::is_child() || handle == libc::RTLD_NEXT || handle == libc::RTLD_DEFAULT {
        return libc::dlsym;
    }
    new_files();
    // SAFETY: `dlsym` takes a C string.
    if unsafe { CStr::from_ptr(name) }.to_bytes().starts_with(b"cublas") { look_up_in_cublas } else { libc::dlsym }
}

unsafe extern "C" fn look_up_in_cublas(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's, for this very function.
    let (found, name) = unsafe { (libc::dlsym(handle, name), CStr::from_ptr(name)) };
    replacement(name).filter(|each| each.real == found.addr()).map_or(found, |each| each.ours as *mut c_void)
}

/// Redirects the calls of the files that were loaded since the last time.
pub fn new_files() {
    /// The files at the start of the loader's list that are done, plus those that had been unloaded by then.
    static DONE: AtomicU64 = AtomicU64::new(0);
    // The outer visit only holds the loader's lock, and gives the counts.
    fork::between_forks(|| {
        elf::visit_files(|first| {
            let counts = first.counts();
            if DONE.load(Relaxed) != counts.loaded {
                // Each unloading since may have moved the later files one place forward.
                let done = redirect_from(DONE.load(Relaxed).saturating_sub(counts.unloaded));
                DONE.store(done + counts.unloaded, Relaxed);
            }
            Break(())
        });
    });
}

/// Returns the place in the loader's list of the first file that is not yet relocated, or the list's length.
fn redirect_from(start: u64) -> u64 {
    device::find_real();
    cublas::find_real();
    cublas_lt::find_real();
    let mut place = 0;
    elf::visit_files(|file| {
        if place >= start {
            if !file.is_relocated() {
                return Break(());
            }
            redirect(&file);
        }
        place += 1;
        Continue(())
    });
    place
}

fn redirect(file: &File) {
    // cuBLAS calls cuBLASLt, for products whose target has been decided.
    let is_cublas = file.soname().is_some_and(|name| name.to_bytes().starts_with(b"libcublas"));
    if is_cublas || file.contains(redirect as *const () as usize) {
        return;
    }
    file.visit_imports(["cublas", "dlsym"], |import| {
        if let Some(replacement) = replacement(import.name)
            && file.binding(&import).or_else(|| only_definition(replacement.name)) == Some(replacement.real)
        {
            // SAFETY: the file is relocated, and a replacement has the type of the real function.
            unsafe { file.bind(&import, replacement.ours) };
        }
    });
}

/// Where the loader is sure to bind a call, whatever the caller's scope.
fn only_definition(name: &str) -> Option<usize> {
    let (mut count, mut found) = (0, None);
    elf::visit_files(|file| {
        if let Some(function) = file.function(name) {
            (count, found) = (count + 1, Some(function));
        }
        Continue(())
    });
    found.filter(|_| count == 1)
}
