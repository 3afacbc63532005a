"""Streams, graphs and green contexts: what the shim relies on, and what a driver refuses it."""

import pytest
from driver import Error

NOT_SUPPORTED, CAPTURE_INVALIDATED = Error(801), Error(901)


@pytest.fixture
def client(new_client):
    client = new_client()
    client("start_marker()")
    return client


def test_every_way_of_launching_uses_every_sm(client):
    assert set(client("marker.counts()").values()) == {client("marker.identify()")["multiprocessors"]}


def test_a_query_breaks_its_streams_capture(client):
    assert client("marker.capture(lambda: code('cuStreamQuery', marker.stream))") == CAPTURE_INVALIDATED


def test_a_graph_with_an_allocation_cannot_be_cloned(client):
    assert client("clone_of_capture(marker.kernel)") is None
    allocate = (
        "lambda: cuda.call('cuMemAllocAsync', ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8), marker.stream)"
    )
    assert client(f"clone_of_capture({allocate})") == NOT_SUPPORTED


def test_a_kernel_on_a_green_contexts_stream_keeps_to_its_sms(client):
    assert client("sms_in_green_context(16)") == 16
