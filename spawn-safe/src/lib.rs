//! Loaded into every program of a share container through `/etc/ld.so.preload`.
//!
//! In a Python process it puts the `python` folder beside this library first on `PYTHONPATH`; the `sitecustomize`
//! there gives the variable its old value back. In any other process it does nothing.
//!
//! It must load in any image from glibc 2.17 on, so it exports nothing, calls only old libc functions, and has no
//! path that allocates through Rust or panics: either would link in the standard library and newer symbols with it.

mod hash_secret;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

const FILE_NAME: &[u8] = b"libgpushare_preload.so";

/// Declares a weak reference to one of Python's symbols, which the loader leaves null unless the program holds an
/// interpreter. Stable Rust cannot declare one, and `dlsym` moved between libraries in glibc 2.34.
macro_rules! weak {
    ($name:ident: $type:ty = $symbol:literal) => {
        std::arch::global_asm!(
            concat!(".weak ", $symbol),
            ".pushsection .data.rel.ro.gpushare_weak, \"aw\"",
            ".balign 8",
            concat!(".globl ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            concat!(stringify!($name), ": .8byte ", $symbol),
            ".popsection",
        );
        unsafe extern "C" {
            safe static $name: $type;
        }
    };
}
use weak;

weak!(gpushare_interpreter: usize = "Py_IsInitialized");

// Nothing here unwinds, but the standard library's unwind tables point at its panic machinery and so keep it linked.
// This overrides that weak pointer. (`panic = "abort"` cannot be set for one crate of a workspace.)
std::arch::global_asm!(
    ".pushsection .rodata.gpushare_no_personality, \"a\"",
    ".balign 8",
    ".globl DW.ref.rust_eh_personality",
    ".hidden DW.ref.rust_eh_personality",
    "DW.ref.rust_eh_personality: .8byte 0",
    ".popsection",
);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: unsafe extern "C" fn(c_int, *const *const c_char) = on_load;

/// # Safety
/// Only for glibc's loader, which passes the program's arguments and has started no thread yet.
unsafe extern "C" fn on_load(argc: c_int, argv: *const *const c_char) {
    if argc < 1 {
        return;
    }
    // SAFETY: `argv` holds `argc` C strings, and nothing else uses the environment yet.
    unsafe {
        let mut arguments =
            slice::from_raw_parts(argv, argc as usize).iter().map(|&text| CStr::from_ptr(text).to_bytes());
        let runs_python = match arguments.next() {
            // Distributions' uWSGI loads Python later, as a plugin.
            Some(program) if program.ends_with(b"uwsgi") || program.ends_with(b"uwsgi_python3") => true,
            _ => gpushare_interpreter != 0 && !skips_sitecustomize(arguments),
        };
        let is_wanted = || !is_set(c"GPUSHARE_PYTHON_SPAWN", c"never") || is_set(c"GPUSHARE_ENGINE_SIZING", c"on");
        if runs_python && is_wanted() {
            libc::dl_iterate_phdr(Some(prepend_if_ours), ptr::null_mut());
            hash_secret::inherit();
        }
    }
}

/// # Safety
/// Only while no other thread uses the environment.
unsafe fn is_set(variable: &CStr, to: &CStr) -> bool {
    // SAFETY: both are C strings.
    unsafe {
        let value = libc::getenv(variable.as_ptr());
        !value.is_null() && libc::strcasecmp(value, to.as_ptr()) == 0
    }
}

/// Whether Python was given `-I`, `-E` or `-S`. Nothing would then restore `PYTHONPATH` for the programs it starts.
fn skips_sitecustomize<'a>(mut arguments: impl Iterator<Item = &'a [u8]>) -> bool {
    while let Some(argument) = arguments.next() {
        let mut letters = match argument {
            b"--check-hash-based-pycs" => {
                arguments.next();
                continue;
            }
            [b'-', letters @ ..] if !matches!(letters, [] | [b'-', ..]) => letters,
            _ => return false,
        };
        while let [letter, rest @ ..] = letters {
            match letter {
                b'I' | b'E' | b'S' => return true,
                b'c' | b'm' => return false,
                b'W' | b'X' => {
                    if rest.is_empty() {
                        arguments.next();
                    }
                    break;
                }
                _ => letters = rest,
            }
        }
    }
    false
}

/// # Safety
/// Only as the callback of `dl_iterate_phdr`, while the process has one thread.
unsafe extern "C" fn prepend_if_ours(object: *mut libc::dl_phdr_info, _size: usize, _data: *mut c_void) -> c_int {
    // SAFETY: the loader names every object with a C string; the format matches its arguments.
    unsafe {
        let Some(folder) = CStr::from_ptr((*object).dlpi_name).to_bytes().strip_suffix(FILE_NAME) else {
            return 0;
        };
        // The separator tells `sitecustomize` what to restore. An empty value takes "/", since an empty entry after
        // ":" would put the working directory on the path.
        let (separator, old) = match libc::getenv(c"PYTHONPATH".as_ptr()).cast_const() {
            old if old.is_null() => (c"", c"".as_ptr()),
            old if *old == 0 => (c"/", old),
            old => (c":", old),
        };
        let size = folder.len() + libc::strlen(old) + c"python:".count_bytes() + 1;
        let new = libc::malloc(size).cast::<c_char>();
        if !new.is_null() {
            let format = c"%.*spython%s%s".as_ptr();
            libc::snprintf(new, size, format, folder.len() as c_int, folder.as_ptr(), separator.as_ptr(), old);
            libc::setenv(c"PYTHONPATH".as_ptr(), new, 1);
            libc::free(new.cast());
        }
    }
    1
}
