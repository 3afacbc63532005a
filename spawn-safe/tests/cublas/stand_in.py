"""Builds the stand-in of cublas.c, and calls it as programs call the real libraries."""

import ctypes
import subprocess
from pathlib import Path

FP32, FP64, FP16 = 0, 1, 2
TRANSA, SM_COUNT_TARGET = 3, 15
WORDS = 23

# The arguments after `handle, transa, transb, m, n, k`, from cuBLAS's header: p is a pointer or a stride, i an int,
# T the type of the matrix A, and B the batch count.
PRODUCTS = {
    "cublasSgemm_v2": "ppipippi",
    "cublasHgemm": "ppipippi",
    "cublasSgemmEx": "ppTipiippii",
    "cublasGemmEx": "ppTipiippiiii",
    "cublasSgemmStridedBatched": "ppippipppipB",
    "cublasHgemmStridedBatched": "ppippipppipB",
    "cublasGemmStridedBatchedEx": "ppTippiipppiipBii",
}
MATMUL, HEURISTIC = "cublasLtMatmul", "cublasLtMatmulAlgoGetHeuristic"
FUNCTIONS = [*PRODUCTS, MATMUL, HEURISTIC]


def build(folder, major=13, suffix=""):
    """Each library comes with a caller that is linked to it. A `suffix` renames the files, as some wheels do."""
    folder.mkdir()
    words = [f"a{index}" for index in range(WORDS)]
    for library in ("cublas", "cublasLt"):
        names = [name for name in FUNCTIONS if (name in PRODUCTS) == (library == "cublas")]
        file = f"lib{library}{suffix}.so.{major}"
        (folder / "map").write_text(f"lib{library}.so.{major} {{ global: *; }};")
        flags = f"-Wl,-soname,{file},--version-script=map,-Bsymbolic"
        command = ["cc", "-shared", "-fPIC", "-O2"]
        subprocess.run([*command, Path(__file__).with_name("cublas.c"), flags, "-o", file], cwd=folder, check=True)
        parameters = ", ".join(f"long {word}" for word in words)
        caller = "".join(
            f"int {name}({parameters}); int via_{name}({parameters}) {{ return {name}({', '.join(words)}); }}\n"
            for name in names
        )
        (folder / "caller.c").write_text(caller)
        linked = ["caller.c", file, "-Wl,-rpath,$ORIGIN,-z,relro,-z,now", "-o", f"{library}-caller.so"]
        subprocess.run([*command, *linked], cwd=folder, check=True)
    return folder


def start_cuda():
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0


class Function:
    """One function, reached by the `route` "linked" or "lookup". A call returns the target that it ran with."""

    def __init__(self, folder, name, route, mode=ctypes.RTLD_LOCAL):
        self.name, self.route = name, route
        self.library = ctypes.CDLL(f"{folder}/{'cublas' if name in PRODUCTS else 'cublasLt'}-caller.so", mode)
        self.library.create.restype = ctypes.POINTER(ctypes.c_int64)
        self.library.last_argument.restype = ctypes.c_int64
        self.handle = self.library.create()

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def _object(self, attributes):
        made = self.library.create()
        for attribute, value in attributes.items():
            made[attribute] = value
        return ctypes.addressof(made.contents)

    def _words(self, m, n, k, data_type, batches, own_target, transposed):
        """The arguments, and for each a letter as in PRODUCTS. An `o` may be replaced by a copy."""
        if self.name in PRODUCTS:
            if own_target:
                self.handle[0] = own_target
            kinds = "piiiii" + PRODUCTS[self.name]
            known = dict(enumerate([ctypes.addressof(self.handle.contents), int(transposed), 0, m, n, k]))
            known |= {kinds.index(kind): value for kind, value in (("T", data_type), ("B", batches)) if kind in kinds}
        else:
            a = self._object({0: data_type, 2: k if transposed else m, 3: m if transposed else k, 5: batches})
            d = self._object({0: data_type, 2: m, 3: n, 5: batches})
            kinds = "po" + ("p" * 14 if self.name == MATMUL else "pppppipp")
            known = {4: a, 11: d} if self.name == MATMUL else {2: a, 5: d, 9: self._object({})}
            known[1] = self._object({TRANSA: int(transposed), SM_COUNT_TARGET: own_target})
        return [known.get(index, (index << 40) + 100 + index) for index in range(WORDS)], kinds

    def __call__(self, m=64, n=64, k=64, data_type=FP16, batches=1, own_target=0, transposed=False, status=0):
        words, kinds = self._words(m, n, k, data_type, batches, own_target, transposed)
        function = self.library[f"via_{self.name}" if self.route == "linked" else self.name]
        assert function(*map(ctypes.c_int64, words)) == status
        for index, kind in enumerate(kinds):
            difference = self.library.last_argument(index) - words[index]
            assert kind == "o" or (difference if kind == "p" else difference % 2**32) == 0, (self.name, index)
        if self.name not in PRODUCTS:
            assert ctypes.c_int64.from_address(words[1] + 8 * SM_COUNT_TARGET).value == own_target
        return self.library.last_target()
