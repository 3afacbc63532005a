"""Memory defaults, against each engine's real code as far as it runs without a GPU. Those not installed are skipped."""

import importlib.util
import os

import pytest

# A share of 10 GiB on a card of 80,000 MiB.
SHARE = {
    "GPUSHARE_MEMORY_MIB": "9600",
    "GPUSHARE_MEMORY_FRACTION": "0.12",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=10240M",
}


def needs(name):
    return pytest.mark.skipif(importlib.util.find_spec(name) is None, reason=f"{name} is not installed")


def last_lines(own, program, **variables):
    result = own.run(program, **{**SHARE, "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables})
    assert result.returncode == 0, result.stderr
    return [line[2:] for line in result.stdout.splitlines() if line.startswith("= ")]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("0=10240M", "9600 0.12"),
        ("0=5440M", "4800 0.06"),
        ("0=2G", "1408 0.0176"),
        ("0=20G", "9600 0.12"),
        ("", "9600 0.12"),
    ],
)
def test_a_process_is_sized_by_the_smaller_of_its_own_limit_and_the_containers(own, limit, expected):
    program = "from gpushare_spawn.engines import usable; print('=', usable()[0], round(usable()[1], 6))"
    assert last_lines(own, program, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=limit) == [expected]


def test_jax(own):
    program = """
        from jaxlib import xla_client
        for setting in ["UNRELATED=1", "XLA_PYTHON_CLIENT_PREALLOCATE=true", "GPUSHARE_MEMORY_MIB=x",
                        "XLA_PYTHON_CLIENT_MEM_FRACTION=.5", "XLA_CLIENT_MEM_FRACTION=.4"]:
            name, value = setting.split("=")
            before = dict(os.environ)
            os.environ[name] = value
            options = xla_client.generate_pjrt_gpu_plugin_options()
            kept = os.environ == {**before, name: value}
            print("=", options.get("memory_fraction"), options.get("preallocate"), kept)
            os.environ.clear(), os.environ.update(before)
    """
    expected = ["0.12 False True", "0.09 True True", "None None True", "0.5 None True", "0.4 None True"]
    assert last_lines(own, program, hooks_may_fail=True) == expected


@needs("tensorflow")
def test_tensorflow(own):
    program = """
        import tensorflow as tf
        from tensorflow.python import pywrap_tfe
        from tensorflow.python.eager import context
        real = pywrap_tfe.TFE_NewContext
        def start(options):
            print("=", os.getenv("TF_FORCE_GPU_ALLOW_GROWTH"), os.getenv("TF_DEVICE_MIN_SYS_MEMORY_IN_MB"))
            return real(options)
        pywrap_tfe.TFE_NewContext = start
        def run(configure):
            this, gpu = context.Context(), context.PhysicalDevice("/physical_device:GPU:0", "GPU")
            this._initialize_physical_devices()
            this._physical_devices.append(gpu), this._visible_device_list.append(gpu)
            this._memory_growth_map[gpu] = None
            configure(this, gpu)
            this.ensure_initialized()
        run(lambda this, gpu: None)
        run(lambda this, gpu: this.set_memory_growth(gpu, False))
        run(lambda this, gpu: this.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(99)]))
        run(lambda this, gpu: os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="false", TF_DEVICE_MIN_SYS_MEMORY_IN_MB="7"))
    """
    assert last_lines(own, program) == ["true 1200", "None 1200", "None None", "false 7"]


@needs("vllm")
def test_vllm(own):
    program = """
        import inspect
        import vllm.platforms.cpu
        vllm.platforms._current_platform = vllm.platforms.cpu.CpuPlatform()
        from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
        for flags in ([], ["--gpu-memory-utilization", "0.9"]):
            parsed = parser.parse_args(["--model=.", *flags])
            print("=", AsyncEngineArgs.from_cli_args(parsed).gpu_memory_utilization)
        for arguments in (EngineArgs("."), AsyncEngineArgs("."), EngineArgs(".", gpu_memory_utilization=0.9)):
            print("=", arguments.gpu_memory_utilization)
        print("=", inspect.signature(vllm.LLM).parameters["gpu_memory_utilization"].default)
    """
    assert last_lines(own, program, HF_HUB_OFFLINE="1") == ["0.108", "0.9", "0.108", "0.108", "0.9", "0.108"]


@pytest.mark.parametrize(
    ("mode", "switch", "sized", "hooked"),
    [("auto", "", True, True), ("auto", "off", False, True), ("never", "", False, False), ("never", "on", True, False)],
)
def test_sizing_has_a_switch_of_its_own(own, mode, switch, sized, hooked):
    program = """
        from jaxlib import xla_client
        print("=", "memory_fraction" in xla_client.generate_pjrt_gpu_plugin_options(), hasattr(mp.Lock(), "_gpushare"))
    """
    assert last_lines(own, program, mode=mode, GPUSHARE_ENGINE_SIZING=switch) == [f"{sized} {hooked}"]
