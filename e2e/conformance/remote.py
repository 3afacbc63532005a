"""A CUDA process that evaluates each line it reads, and answers with the value or the CUDA error."""

import ctypes
import os
import sys

import gpu as cuda
from multiprocessors import Marker, made

PR_SET_DUMPABLE = 4


def start():
    scope["gpu"] = cuda.Gpu()
    return scope["gpu"].identify()


def start_marker():
    scope["marker"] = Marker()


def clone_of_capture(work):
    made("cuGraphClone", scope["marker"].capture(work))


def sms_in_green_context(least):
    marker, every, group = scope["marker"], (ctypes.c_uint64 * 18)(), (ctypes.c_uint64 * 18)()
    cuda.call("cuDeviceGetDevResource", 0, every, 1)
    cuda.call("cuDevSmResourceSplitByCount", group, ctypes.byref(ctypes.c_uint(1)), every, None, 0, least)
    green = made("cuGreenCtxCreate", made("cuDevResourceGenerateDesc", group, 1), 0, 1)
    marker.stream = made("cuGreenCtxStreamCreate", green, 1, 0)
    return marker.count(marker.kernel)


def become(uid):
    os.setgid(uid)
    os.setuid(uid)
    # As a process that was started under this user would be.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)


def code(function, *arguments):
    return getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)


def current_context_code():
    return code("cuCtxGetCurrent", ctypes.byref(ctypes.c_void_p()))


def in_forked_child(function):
    if (child := os.fork()) == 0:
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fill():
    """Allocates all that it can, and says how many MiB that was."""
    total = 0
    for mib in (256, 16, 2):
        while scope["gpu"].can_allocate(mib):
            total += mib
    return total


def round_trip(data, size):
    """Sets a buffer to 7s, copies `data` over its start, and reads it back."""
    address, back = ctypes.c_uint64(scope["gpu"].allocate(1)), ctypes.create_string_buffer(size)
    cuda.call("cuMemsetD8_v2", address, 7, ctypes.c_size_t(size))
    cuda.call("cuMemcpyHtoD_v2", address, bytes(data), ctypes.c_size_t(len(data)))
    cuda.call("cuMemcpyDtoH_v2", back, address, ctypes.c_size_t(size))
    return list(back.raw)


def error_name(number):
    name = ctypes.c_char_p()
    cuda.call("cuGetErrorName", number, ctypes.byref(name))
    return name.value.decode()


scope = globals()
for line in sys.stdin:
    try:
        cuda.report(value=eval(line, scope))
    except cuda.CudaError as error:
        cuda.report(error=error.code)
