//! Points the loaded files' calls at our replacements.
//!
//! A call is redirected only if it leads to the very function that we would call in turn. So other copies of cuBLAS, and
//! other libraries' hooks, keep their callers. Calls to `dlsym` are redirected for two reasons: programs look cuBLAS up
//! that way, and it follows nearly every `dlopen`, which is when there are new files to redirect.

use std::{
    arch::naked_asm,
    collections::BTreeSet,
    ffi::{CStr, c_char, c_void},
    mem::MaybeUninit,
    ops::ControlFlow::{Break, Continue},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    cublas, cublas_lt,
    elf::{self, Counts, File},
    is_forked,
};

type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub struct Replacement {
    pub name: &'static str,
    /// The library that a file must need for the loader to bind it to `real`. None for glibc.
    pub library: Option<&'static CStr>,
    pub real: usize,
    pub ours: usize,
}

fn cublas_replacements() -> impl Iterator<Item = Replacement> {
    cublas::replacements().into_iter().chain(cublas_lt::replacements())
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
    // Allocators and sanitizers use `RTLD_NEXT`, at moments when we could not allocate.
    if is_forked() || handle == libc::RTLD_NEXT || handle == libc::RTLD_DEFAULT {
        return libc::dlsym;
    }
    new_files();
    // SAFETY: `dlsym` takes a C string.
    if unsafe { CStr::from_ptr(name) }.to_bytes().starts_with(b"cublas") { look_up_in_cublas } else { libc::dlsym }
}

unsafe extern "C" fn look_up_in_cublas(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's, for this very function.
    let found = unsafe { libc::dlsym(handle, name) };
    cublas_replacements().find(|each| each.real == found.addr()).map_or(found, |each| each.ours as *mut c_void)
}

/// Redirects the calls of the files that were loaded since the last time.
pub fn new_files() {
    const ATTEMPTS: usize = 100;
    (0..ATTEMPTS).any(|_| try_new_files());
}

/// Returns false if another thread unloaded a file meanwhile.
fn try_new_files() -> bool {
    static LOADED: AtomicU64 = AtomicU64::new(0);
    let (mut counts, mut files, mut has_cublas) = (Counts::default(), BTreeSet::new(), false);
    elf::visit_files(|file| {
        counts = file.counts();
        if counts.loaded == LOADED.load(Ordering::Acquire) {
            return Break(());
        }
        has_cublas |= is_cublas(&file);
        files.insert(file.id());
        Continue(())
    });
    if files.is_empty() {
        return true;
    }
    wait_for_loader();
    if has_cublas {
        cublas::find_real();
        cublas_lt::find_real();
    }
    let lookups: [Lookup; 2] = [libc::dlsym, dlsym];
    let lookup = Replacement { name: "dlsym", library: None, real: lookups[0] as usize, ours: lookups[1] as usize };
    let replacements: Vec<_> = cublas_replacements().chain([lookup]).map(|each| (is_first(&each), each)).collect();

    let mut is_current = true;
    elf::visit_files(|file| {
        // After an unloading, an ID may be that of a newer file, which the loader is still relocating.
        is_current = file.counts().unloaded == counts.unloaded;
        if is_current && files.contains(&file.id()) && is_first_visit(&file) {
            redirect(&file, &replacements);
        }
        Continue(())
    });
    if is_current {
        LOADED.store(counts.loaded, Ordering::Release);
    }
    is_current
}

fn is_cublas(file: &File) -> bool {
    file.name().starts_with(b"libcublas")
}

/// Returns once any `dlopen` that another thread has begun has ended, since `dladdr` takes the same lock.
fn wait_for_loader() {
    // SAFETY: `dladdr` takes any address.
    unsafe { libc::dladdr(wait_for_loader as *const c_void, MaybeUninit::uninit().as_mut_ptr()) };
}

/// Whether no other definition comes before the real one in the global scope.
fn is_first(replacement: &Replacement) -> bool {
    let name = format!("{}\0", replacement.name);
    // SAFETY: the name ends with a zero.
    let global = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) };
    global.is_null() || global.addr() == replacement.real
}

fn is_first_visit(file: &File) -> bool {
    /// With the count of unloadings, since each may free an ID.
    static VISITED: Mutex<(u64, BTreeSet<usize>)> = Mutex::new((0, BTreeSet::new()));
    let mut visited = VISITED.lock().unwrap_or_else(PoisonError::into_inner);
    if visited.0 != file.counts().unloaded {
        *visited = (file.counts().unloaded, BTreeSet::new());
    }
    visited.1.insert(file.id())
}

/// Each replacement comes with the answer of [`is_first`].
fn redirect(file: &File, replacements: &[(bool, Replacement)]) {
    // cuBLAS calls cuBLASLt, for products whose target has been decided.
    if is_cublas(file) || file.contains(redirect as *const () as usize) {
        return;
    }
    for import in file.imports() {
        let named = replacements.iter().find(|(_, each)| each.name.as_bytes() == import.name.to_bytes());
        let Some((is_first, replacement)) = named else { continue };
        let leads_to_real = match file.binding(&import) {
            Some(function) => function == replacement.real,
            None => *is_first && replacement.library.is_none_or(|library| file.needs(library)),
        };
        if leads_to_real {
            // SAFETY: `new_files` has waited for the loader, and a replacement has the type of the real function.
            unsafe { file.bind(&import, replacement.ours) };
        }
    }
}
