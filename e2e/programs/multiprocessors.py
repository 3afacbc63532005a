"""Shows on which multiprocessors (SMs) each way of launching work runs, on the simulated driver or a real one.

    marker = Marker()
    marker.count(marker.kernel)     # the number of SMs that one launch ran on
    marker.counts()                 # the same for each of WAYS

Run as a program, it answers each line of its input, a Python expression that may use `marker`, with a line of JSON.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

from gpu import Gpu, call, report

MAX_SMS = 256
BLOCKS = 1056
WAYS = ["kernel", "default_stream", "per_thread_stream", "extended", "graph", "updated_graph", "graph_with_new_node"]
_COOPERATIVE = 2
_NON_BLOCKING = 1

_PTX = b"""
.version 6.3
.target sm_70
.address_size 64

// out[SM] = value. It sleeps, so that the first SMs cannot take every block.
.visible .entry mark(.param .u64 out, .param .u32 value) {
    .reg .u32 %r<2>;
    .reg .u64 %rd<2>;
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [value];
    cvta.to.global.u64 %rd0, %rd0;
    mov.u32 %r1, %smid;
    mul.wide.u32 %rd1, %r1, 4;
    add.u64 %rd0, %rd0, %rd1;
    nanosleep.u32 200000;
    st.global.u32 [%rd0], %r0;
    ret;
}
"""
_SHAPE = (BLOCKS, 1, 1, 1, 1, 1, 0)


class _Config(ctypes.Structure):
    _fields_ = [("shape", c_uint32 * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint32)]


class _NodeParameters(ctypes.Structure):
    _fields_ = [("function", c_void_p), ("shape", c_uint32 * 7), ("arguments", c_void_p), ("rest", c_void_p * 3)]


def made(function: str, *arguments: object) -> c_void_p:
    """The handle that a function writes to its first argument."""
    call(function, byref(handle := c_void_p()), *arguments)
    return handle


class Marker(Gpu):
    """Each launch writes a new value, so work that runs with old arguments, or too late, counts no SM."""

    def __init__(self) -> None:
        super().__init__()
        self.prepare()

    def prepare(self) -> None:
        """Makes all that it needs in the current context."""
        self._function = made("cuModuleGetFunction", made("cuModuleLoadData", _PTX), b"mark")
        self._out, self._value = c_uint64(self.allocate(1)), c_uint32(0)
        self._arguments = (c_void_p * 2)(ctypes.addressof(self._out), ctypes.addressof(self._value))
        self.stream = made("cuStreamCreate", _NON_BLOCKING)
        call("cuMemsetD32_v2", self._out, 0, c_size_t(MAX_SMS))
        self.synchronize()

    def used(self, way: Callable[[], c_void_p]) -> list[int]:
        """`way` launches the kernel, and returns the stream that is then waited for."""
        self._value.value += 1
        call("cuStreamSynchronize", way())
        marks = (c_uint32 * MAX_SMS)()
        call("cuMemcpyDtoH_v2", marks, self._out, c_size_t(ctypes.sizeof(marks)))
        return [number for number, value in enumerate(marks) if value == self._value.value]

    def count(self, way: Callable[[], c_void_p]) -> int:
        return len(self.used(way))

    def counts(self) -> dict[str, int]:
        return {way: self.count(getattr(self, way)) for way in WAYS}

    def kernel(self) -> c_void_p:
        call("cuLaunchKernel", self._function, *_SHAPE, self.stream, self._arguments, None)
        return self.stream

    def default_stream(self) -> c_void_p:
        call("cuLaunchKernel", self._function, *_SHAPE, None, self._arguments, None)
        return c_void_p(0)

    def per_thread_stream(self) -> c_void_p:
        call("cuLaunchKernel_ptsz", self._function, *_SHAPE, None, self._arguments, None)
        return c_void_p(2)

    def extended(self, cooperative: bool = False) -> c_void_p:
        attribute = (c_uint64 * 9)(_COOPERATIVE, cooperative)
        config = _Config(_SHAPE, self.stream, ctypes.addressof(attribute), 1)
        call("cuLaunchKernelEx", byref(config), self._function, self._arguments, None)
        return self.stream

    def cooperative(self) -> c_void_p:
        call("cuLaunchCooperativeKernel", self._function, *_SHAPE, self.stream, self._arguments)
        return self.stream

    def capture(self, work: Callable[[], object]) -> c_void_p:
        call("cuStreamBeginCapture_v2", self.stream, 0)
        work()
        call("cuStreamEndCapture", self.stream, byref(graph := c_void_p()))
        return graph

    def graph(self, work: Callable[[], object] | None = None) -> c_void_p:
        """Destroys the graph before the launch, as PyTorch does."""
        graph = self.capture(work or self.kernel)
        executable = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        call("cuGraphDestroy", graph)
        return self._launch_last(executable)

    def graph_with_allocation(self) -> c_void_p:
        def work() -> None:
            call("cuMemFreeAsync", made("cuMemAllocAsync", c_size_t(256), self.stream), self.stream)
            self.kernel()

        return self.graph(work)

    def updated_graph(self) -> c_void_p:
        _, executable = self._launch_with_old_value()
        call("cuGraphExecUpdate_v2", executable, self.capture(self.kernel), (c_void_p * 3)())
        return self._launch_last(executable)

    def graph_with_new_node(self) -> c_void_p:
        graph, executable = self._launch_with_old_value()
        call("cuGraphGetNodes", graph, byref(node := c_void_p()), byref(c_size_t(1)))
        parameters = _NodeParameters(self._function, _SHAPE, ctypes.addressof(self._arguments))
        call("cuGraphExecKernelNodeSetParams_v2", executable, node, byref(parameters))
        return self._launch_last(executable)

    def _launch_with_old_value(self) -> tuple[c_void_p, c_void_p]:
        graph = self.capture(self.kernel)
        executable = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        call("cuGraphLaunch", executable, self.stream)
        self._value.value += 1
        return graph, executable

    def _launch_last(self, executable: c_void_p) -> c_void_p:
        call("cuGraphLaunch", executable, self.stream)
        call("cuGraphExecDestroy", executable)
        return self.stream


if __name__ == "__main__":
    marker = Marker()
    report(**marker.identify())
    for line in sys.stdin:
        report(value=eval(line))
