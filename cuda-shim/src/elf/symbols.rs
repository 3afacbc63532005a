//! A loaded file's table of dynamic symbols, and the hash table by which they are found.

use std::{
    arch::x86_64::{_MM_HINT_T0, _mm_prefetch},
    ffi::{CStr, c_char},
    marker::PhantomData,
    ops::Range,
};

use libc::Elf64_Sym;

const STT_FUNC: u8 = 2;
/// How many symbols ahead a scan asks the CPU to load a name.
const PREFETCH_DISTANCE: usize = 32;

/// Each index and offset that it is given must be from the file's own tables, which the loader has relied on too.
#[derive(Clone, Copy)]
pub struct Symbols<'a> {
    table: *const Elf64_Sym,
    strings: *const c_char,
    file: PhantomData<&'a ()>,
}

impl<'a> Symbols<'a> {
    pub fn new(table: *const Elf64_Sym, strings: *const c_char) -> Self {
        Self { table, strings, file: PhantomData }
    }

    pub fn get(self, index: usize) -> &'a Elf64_Sym {
        // SAFETY: see the type.
        unsafe { &*self.table.add(index) }
    }

    pub fn string(self, offset: usize) -> &'a CStr {
        // SAFETY: see the type.
        unsafe { CStr::from_ptr(self.strings.add(offset)) }
    }

    pub fn name(self, index: usize) -> &'a CStr {
        self.string(self.get(index).st_name as usize)
    }

    fn name_start(self, index: usize) -> *const c_char {
        self.strings.wrapping_add(self.get(index).st_name as usize)
    }

    pub fn is_defined_function(self, index: usize) -> bool {
        self.get(index).st_shndx != 0 && self.get(index).st_info & 0xf == STT_FUNC
    }

    /// It reads no more of the name than it must: those of C++ are long.
    #[inline(always)]
    pub fn begins_with<const N: usize>(self, index: usize, prefixes: [&str; N]) -> bool {
        let name = self.name_start(index);
        // SAFETY: a comparison ends at the name's end, where the bytes differ or the prefix ends.
        prefixes
            .iter()
            .any(|prefix| prefix.bytes().enumerate().all(|(at, byte)| unsafe { *name.add(at) } as u8 == byte))
    }

    /// The same indexes. Names lie in no order, so a scan of them would otherwise mostly wait for memory.
    pub fn prefetching(self, indexes: Range<usize>) -> impl Iterator<Item = usize> {
        let end = indexes.end;
        indexes.inspect(move |index| {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.name_start((index + PREFETCH_DISTANCE).min(end - 1))) }
        })
    }
}

/// Four numbers, a Bloom filter of 64-bit words, the buckets and the chains. Its ranges are of the symbol table's indexes.
#[derive(Clone, Copy)]
pub struct GnuHashTable(pub *const u32);

impl GnuHashTable {
    fn word(self, index: usize) -> usize {
        // SAFETY: the index follows from the table's own numbers, which the loader has relied on too.
        unsafe { *self.0.add(index) as usize }
    }

    /// The symbols before it are not in the table.
    pub fn first_symbol(self) -> usize {
        self.word(1)
    }

    fn buckets(self) -> Range<usize> {
        let start = 4 + 2 * self.word(2);
        start..start + self.word(0)
    }

    /// Its lowest bit is set if the symbol ends a chain.
    fn hash(self, symbol: usize) -> usize {
        self.word(self.buckets().end + symbol - self.first_symbol())
    }

    /// An empty bucket holds 0.
    fn chain_from(self, start: usize) -> Range<usize> {
        if start == 0 || start < self.first_symbol() {
            return 0..0;
        }
        start..(start..).find(|index| self.hash(*index) & 1 == 1).map_or(start, |last| last + 1)
    }

    /// The symbols whose names have the same hash.
    pub fn candidates(self, name: &str) -> impl Iterator<Item = usize> {
        let hash = name.bytes().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let bucket = (hash as usize).checked_rem(self.buckets().len());
        let chain = self.chain_from(bucket.map_or(0, |bucket| self.word(self.buckets().start + bucket)));
        chain.filter(move |index| self.hash(*index) | 1 == hash as usize | 1)
    }

    pub fn all(self) -> Range<usize> {
        let last_chain = self.buckets().map(|bucket| self.word(bucket)).max().unwrap_or(0);
        self.first_symbol()..self.chain_from(last_chain).end
    }
}
