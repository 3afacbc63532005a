//! Reads the files that the dynamic loader has loaded, and writes their entries in the global offset table (GOT).

mod symbols;

use std::{
    ffi::{CStr, c_int, c_void},
    ops::{ControlFlow, Range},
    slice,
    sync::atomic::{AtomicUsize, Ordering},
};

use libc::{Elf64_Phdr, Elf64_Rela, PF_R, PF_W, PF_X, PROT_READ, PROT_WRITE, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD};

use self::symbols::{GnuHashTable, Symbols};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;
const PAGE: usize = 4096;
const FILTER_LENGTH: usize = 1024;
const FEW_RELOCATIONS: usize = 4096;

/// How many files the process has loaded and unloaded so far.
pub struct Counts {
    pub loaded: u64,
    pub unloaded: u64,
}

pub struct File<'a>(&'a libc::dl_phdr_info);

/// The GOT entry through which a file calls a function of another.
pub struct Import<'a> {
    pub name: &'a CStr,
    entry: &'a AtomicUsize,
    is_lazy: bool,
}

unsafe extern "C" {
    fn _dl_find_object(address: *const c_void, result: *mut [u64; 12]) -> c_int;
}

/// In the order of loading. It holds a recursive lock, without which no file is added or removed.
pub fn visit_files(mut visit: impl FnMut(File) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(File) -> ControlFlow<()>;
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and the pointer from below.
        unsafe { (*visit.cast::<Visit>())(File(&*info)).is_break().into() }
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

impl<'a> File<'a> {
    pub fn counts(&self) -> Counts {
        Counts { loaded: self.0.dlpi_adds, unloaded: self.0.dlpi_subs }
    }

    /// Whether the loader has finished writing to it, which this thread's own `dlopen` may not have.
    pub fn is_relocated(&self) -> bool {
        // SAFETY: it takes any address, and the result has the size of a `struct dl_find_object`.
        let is_known = |address| unsafe { _dl_find_object(address as *const c_void, &mut [0; 12]) } == 0;
        self.segments(PT_LOAD).next().is_some_and(|(range, _)| is_known(range.start))
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, &'a Elf64_Phdr)> {
        let base = self.0.dlpi_addr as usize;
        // SAFETY: the loader gives the address and number of the headers.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(move |header| {
            let start = base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header)
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|(range, _)| range.contains(&address))
    }

    /// The values of the dynamic section's entries with this tag.
    fn dynamic(&self, tag: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the segment is an array of tags and values.
        let entries = self.segments(PT_DYNAMIC).flat_map(|(range, _)| unsafe {
            slice::from_raw_parts(range.start as *const [usize; 2], range.len() / size_of::<[usize; 2]>())
        });
        entries.take_while(|[tag, _]| *tag != 0).filter(move |[found, _]| *found == tag).map(|[_, value]| *value)
    }

    /// The loader has made such an entry absolute, except in a read-only dynamic section, as the vDSO's is.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        self.dynamic(tag).next().filter(|address| self.contains(*address)).map(|address| address as *const T)
    }

    pub fn soname(&self) -> Option<&'a CStr> {
        Some(self.symbols()?.string(self.dynamic(DT_SONAME).next()?))
    }

    fn hash_table(&self) -> Option<GnuHashTable> {
        self.table(DT_GNU_HASH).map(GnuHashTable)
    }

    fn symbols(&self) -> Option<Symbols<'a>> {
        Some(Symbols::new(self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?))
    }

    /// The address of a function that this file defines.
    pub fn function(&self, name: &str) -> Option<usize> {
        self.hash_table()?.candidates(name).find_map(|index| {
            let symbols = self.symbols()?;
            (symbols.is_defined_function(index) && symbols.name(index).to_bytes() == name.as_bytes())
                .then(|| self.0.dlpi_addr.wrapping_add(symbols.get(index).st_value) as usize)
        })
    }

    /// The names of the functions that this file defines.
    pub fn function_names(&self) -> impl Iterator<Item = &'a CStr> {
        self.hash_table().zip(self.symbols()).into_iter().flat_map(|(table, symbols)| {
            symbols
                .prefetching(table.all())
                .filter(move |index| symbols.is_defined_function(*index))
                .map(move |index| symbols.name(index))
        })
    }

    fn is_in_writable_segment(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|(range, header)| range.contains(&address) && header.p_flags & PF_W != 0)
    }

    /// Up to `length` bytes of code from `address` on. None if that is not code of this file.
    pub fn code(&self, address: usize, length: usize) -> Option<&'a [u8]> {
        let is_code = |header: &Elf64_Phdr| header.p_flags & (PF_R | PF_X) == PF_R | PF_X;
        let (range, _) = self.segments(PT_LOAD).find(|(range, header)| range.contains(&address) && is_code(header))?;
        // SAFETY: the bytes are in a readable segment.
        Some(unsafe { slice::from_raw_parts(address as *const u8, length.min(range.end - address)) })
    }

    /// The word at `address`, if it is in this file's writable data.
    pub fn variable(&self, address: usize) -> Option<&'a AtomicUsize> {
        let is_relro = self.segments(PT_GNU_RELRO).any(|(range, _)| range.contains(&address));
        // SAFETY: the word is aligned and writable.
        (self.is_in_writable_segment(address) && !is_relro && address.is_multiple_of(size_of::<usize>()))
            .then(|| unsafe { AtomicUsize::from_ptr(address as *mut usize) })
    }

    fn relocations(&self, table: usize, size: usize) -> &'a [Elf64_Rela] {
        let found = self.table(table).zip(self.dynamic(size).next());
        // SAFETY: the address and size are from this file's own tables, which the loader has relied on too.
        found.map_or(&[], |(start, bytes)| unsafe { slice::from_raw_parts(start, bytes / size_of::<Elf64_Rela>()) })
    }

    /// The range of the symbol table's indexes in which the undefined symbols lie, if that is known.
    fn undefined_symbols(&self) -> Option<Range<usize>> {
        // GNU ld also hashes a program's undefined symbol if the program takes its address.
        // SAFETY: the loader gives a C string, which is empty for the program.
        let is_program = unsafe { *self.0.dlpi_name } == 0;
        // They come before those in the hash table. A linker gives 1 or 0 here for a file that defines no symbol.
        Some(1..self.hash_table()?.first_symbol()).filter(|range| !range.is_empty() && !is_program)
    }

    /// Visits those whose names begin with one of `prefixes`.
    ///
    /// A large library has megabytes of relocations, so there this stops once it has found an entry of the PLT for each
    /// such symbol. It then misses a second entry, which some linkers make if the function's address is taken.
    #[inline(always)]
    pub fn visit_imports<const N: usize>(&self, prefixes: [&str; N], mut visit: impl FnMut(Import<'a>)) {
        let Some(symbols) = self.symbols() else { return };
        // `st_value` is set if this file defines the function, or if its PLT entry is the function's address for all.
        let is_wanted = |index: &usize| symbols.get(*index).st_value == 0 && symbols.begins_with(*index, prefixes);
        // By a symbol's index, modulo the length. It saves reading most relocations' symbols.
        let (mut may_be_wanted, mut missing) = ([true; FILTER_LENGTH], usize::MAX);
        if let Some(undefined) = self.undefined_symbols() {
            may_be_wanted.fill(false);
            let wanted = symbols.prefetching(undefined).filter(is_wanted);
            missing = wanted.inspect(|index| may_be_wanted[index % FILTER_LENGTH] = true).count();
        }
        if missing == 0 {
            return;
        }
        let mut visit_among = |relocations: &[Elf64_Rela], kind: u32, most: usize| {
            let index = |relocation: &Elf64_Rela| (relocation.r_info >> 32) as usize;
            let wanted = relocations.iter().filter(|each| {
                may_be_wanted[index(each) % FILTER_LENGTH] && each.r_info as u32 == kind && is_wanted(&index(each))
            });
            wanted.take(most).fold(0, |count, relocation| {
                let address = self.0.dlpi_addr.wrapping_add(relocation.r_offset) as *mut usize;
                // SAFETY: a GOT entry is an aligned word.
                let entry = unsafe { AtomicUsize::from_ptr(address) };
                visit(Import { name: symbols.name(index(relocation)), entry, is_lazy: kind == R_X86_64_JUMP_SLOT });
                count + 1
            })
        };
        missing -= visit_among(self.relocations(DT_JMPREL, DT_PLTRELSZ), R_X86_64_JUMP_SLOT, missing);
        // Most relocations outside the PLT are relative, and name no symbol. Those come first.
        let relative = self.dynamic(DT_RELACOUNT).next().unwrap_or(0);
        let others = self.relocations(DT_RELA, DT_RELASZ).get(relative..).unwrap_or_default();
        if missing > 0 || others.len() <= FEW_RELOCATIONS {
            visit_among(others, R_X86_64_GLOB_DAT, usize::MAX);
        }
    }

    /// Where the import leads, or None if the loader will bind it at its first call.
    pub fn binding(&self, import: &Import) -> Option<usize> {
        Some(import.entry.load(Ordering::Relaxed)).filter(|address| !(import.is_lazy && self.contains(*address)))
    }

    /// # Safety
    /// This file is relocated, and `function` can stand in for the import.
    pub unsafe fn bind(&self, import: &Import, function: usize) {
        let address = import.entry.as_ptr().addr();
        if !self.is_in_writable_segment(address) {
            return;
        }
        // The loader rounds both ends of the read-only part down.
        let page = address / PAGE;
        let is_read_only =
            self.segments(PT_GNU_RELRO).any(|(part, _)| (part.start / PAGE..part.end / PAGE).contains(&page));
        // SAFETY: the page is this file's, and stays readable.
        let protect =
            |flags| !is_read_only || unsafe { libc::mprotect((page * PAGE) as *mut c_void, PAGE, flags) } == 0;
        if protect(PROT_READ | PROT_WRITE) {
            import.entry.store(function, Ordering::Release);
            protect(PROT_READ);
        }
    }
}
