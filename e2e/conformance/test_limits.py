"""What the MPS variables limit."""

LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


def test_the_memory_limit_is_for_each_process_and_counts_its_context(attached, nvml):
    for limit in ("0=4G", "0=4096M"):
        client = attached(**{LIMIT: limit})
        identity = client("gpu.identify()")
        assert identity["total_mib"] > 4096
        assert 4096 - 640 <= identity["free_mib"] <= 4096 - 256
        assert abs(client("fill()") - identity["free_mib"]) <= 4
        assert abs(nvml.processes("MPSCompute")[client.pid] - 4096) <= 8


def test_a_limit_for_a_gpu_that_is_not_there_drops_every_limit(attached):
    assert attached(**{LIMIT: "0=4G,1=4G"})("gpu.can_allocate(5 * 1024)")


def test_a_thread_percentage_rounds_down_to_pairs_and_makes_the_context_smaller(attached, nvml):
    whole, quarter = attached(), attached(**{PERCENTAGE: "25"})
    assert quarter("gpu.identify()")["multiprocessors"] == whole("gpu.identify()")["multiprocessors"] // 8 * 2
    memory = nvml.processes()
    assert memory[quarter.pid] < memory[whole.pid] / 2


def test_a_client_cannot_exceed_the_servers_percentage(new_daemon, new_client):
    whole = new_client().start()["multiprocessors"]
    daemon = new_daemon(**{PERCENTAGE: "50"})
    assert new_client(daemon.folder, **{PERCENTAGE: "100"}).start()["multiprocessors"] == whole // 4 * 2


def test_the_lowest_percentage_leaves_8_multiprocessors_on_hopper(attached):
    assert attached(**{PERCENTAGE: "1"})("gpu.identify()")["multiprocessors"] == 8


def test_nvml_counts_128_cores_for_each_multiprocessor_on_hopper(new_client, nvml):
    assert nvml.number("nvmlDeviceGetNumGpuCores") == 128 * new_client().start()["multiprocessors"]
