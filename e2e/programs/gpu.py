"""CUDA for test pods, through ctypes alone. It runs the same on the simulated driver and on a real one.

    gpu = Gpu()                  # starts CUDA on device 0; every failure is a CudaError with its code
    report(**gpu.identify())     # one line of JSON
    gpu.allocate(3 * 1024)       # MiB
    gpu.compute()                # a kernel whose answer is checked
    gpu.launch_long(5); gpu.synchronize()
    gpu.illegal_access()

Run as a program, it reports who it is after one checked kernel.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import uuid
from typing import TypedDict

MIB = 1 << 20
OUT_OF_MEMORY = 2
_MULTIPROCESSOR_COUNT = 16
_MPS_ENABLED = 133
_THREADS = 32

_PTX = b"""
.version 6.0
.target sm_70
.address_size 64

// out[thread] = thread * thread + seed
.visible .entry squares(.param .u64 out, .param .u32 seed) {
    .reg .u32 %r<3>;
    .reg .u64 %rd<2>;
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [seed];
    cvta.to.global.u64 %rd0, %rd0;
    mov.u32 %r1, %tid.x;
    mad.lo.u32 %r2, %r1, %r1, %r0;
    mul.wide.u32 %rd1, %r1, 4;
    add.u64 %rd0, %rd0, %rd1;
    st.global.u32 [%rd0], %r2;
    ret;
}

// Keeps writing to memory until the time is up, as real work would.
.visible .entry linger(.param .u64 out, .param .u64 nanoseconds) {
    .reg .u64 %rd<3>;
    .reg .pred %p;
    ld.param.u64 %rd0, [out];
    ld.param.u64 %rd1, [nanoseconds];
    mov.u64 %rd2, %globaltimer;
    add.u64 %rd1, %rd1, %rd2;
again:
    mov.u64 %rd2, %globaltimer;
    st.volatile.global.u64 [%rd0], %rd2;
    setp.lt.u64 %p, %rd2, %rd1;
    @%p bra again;
    ret;
}
"""


class CudaError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(function, code)
        self.function = function
        self.code = code

    def __str__(self) -> str:
        return f"{self.function} gave CUDA error {self.code}"


class Identity(TypedDict):
    pid: int
    uid: int
    devices: int
    uuid: str
    name: str
    mps: bool
    multiprocessors: int
    free_mib: int
    total_mib: int


def call(function: str, *arguments: object) -> None:
    """Calls any function of the driver API."""
    code = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    if code != 0:
        raise CudaError(function, code)


def report(**facts: object) -> None:
    """Writes one whole line of JSON, also when several processes share the output."""
    sys.stdout.write(json.dumps(facts) + "\n")
    sys.stdout.flush()


class Gpu:
    """The primary context of one device, current in the thread that made this."""

    def __init__(self, device: int = 0) -> None:
        self._device = device
        context, self._module = ctypes.c_void_p(), ctypes.c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuModuleLoadData", ctypes.byref(self._module), _PTX)
        self._results = self.allocate(1)
        self._runs = 0

    def identify(self) -> Identity:
        count, identifier, name = ctypes.c_int(), ctypes.create_string_buffer(16), ctypes.create_string_buffer(96)
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call("cuDeviceGetCount", ctypes.byref(count))
        call("cuDeviceGetUuid", identifier, self._device)
        call("cuDeviceGetName", name, len(name), self._device)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return Identity(
            pid=os.getpid(),
            uid=os.getuid(),
            devices=count.value,
            uuid=f"GPU-{uuid.UUID(bytes=identifier.raw)}",
            name=name.value.decode(),
            mps=self._attribute(_MPS_ENABLED) == 1,
            multiprocessors=self._attribute(_MULTIPROCESSOR_COUNT),
            free_mib=free.value // MIB,
            total_mib=total.value // MIB,
        )

    def allocate(self, mib: float) -> int:
        address = ctypes.c_uint64()
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(int(mib * MIB)))
        return address.value

    def can_allocate(self, mib: float) -> bool:
        """Allocates and keeps the memory, or says that there is not enough."""
        try:
            self.allocate(mib)
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return False
        return True

    def free(self, address: int) -> None:
        call("cuMemFree_v2", ctypes.c_uint64(address))

    def compute(self) -> None:
        """Runs a kernel whose answer differs each time, and raises unless the answer is right."""
        self._runs += 1
        self._launch("squares", _THREADS, ctypes.c_uint64(self._results), ctypes.c_uint32(self._runs))
        self.synchronize()
        answer = (ctypes.c_uint32 * _THREADS)()
        call("cuMemcpyDtoH_v2", answer, ctypes.c_uint64(self._results), ctypes.c_size_t(ctypes.sizeof(answer)))
        if list(answer) != [thread * thread + self._runs for thread in range(_THREADS)]:
            raise ArithmeticError(f"the GPU gave a wrong answer: {list(answer)}")

    def launch_long(self, seconds: float, stream: ctypes.c_void_p | None = None) -> None:
        """Returns at once, with the kernel in flight."""
        self._launch("linger", 1, ctypes.c_uint64(self._results), ctypes.c_uint64(int(seconds * 1e9)), stream=stream)

    def illegal_access(self) -> None:
        """Raises error 700, and under MPS faults every process on the GPU."""
        self._launch("squares", 1, ctypes.c_uint64(8), ctypes.c_uint32(0))
        self.synchronize()

    def synchronize(self) -> None:
        call("cuCtxSynchronize")

    def _attribute(self, attribute: int) -> int:
        value = ctypes.c_int()
        call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self._device)
        return value.value

    def _launch(
        self,
        name: str,
        threads: int,
        *arguments: ctypes.c_uint64 | ctypes.c_uint32,
        stream: ctypes.c_void_p | None = None,
    ) -> None:
        function = ctypes.c_void_p()
        call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, stream, pointers, None)


if __name__ == "__main__":
    gpu = Gpu()
    gpu.compute()
    report(**gpu.identify())
