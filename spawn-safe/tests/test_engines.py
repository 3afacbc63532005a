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
    ("version", "warned"), [((0, 8, 5), True), ((0, 9, 0, 1), True), ((0, 9, 1), False), ((0, 1, "dev1"), False)]
)
def test_a_vllm_that_cannot_work_in_a_share_is_named(own, version, warned):
    own.write("vllm/__init__.py", f"__version_tuple__, __version__ = {version}, 'X'")
    own.write("vllm/v1/worker/gpu_worker.py", "")
    assert ("use vLLM 0.9.1 or later" in own.run("import vllm.v1.worker.gpu_worker", **SHARE).stderr) == warned


def test_sglang_leaves_room_in_the_share_for_what_it_plans(own):
    """SGLang's own choice of settings, without its kernels, its models and their dependencies."""
    own.write("bin/nvidia-smi", "#!/bin/sh\necho 80000\n").chmod(0o755)
    program = """
        import importlib.machinery, torch
        from unittest.mock import MagicMock
        LEFT_OUT = ("triton PIL torchvision transformers huggingface_hub pybase64 requests aiohttp meteorjson psutil "
                    "zmq urllib3 safetensors tokenizers sglang.lang sglang.kernels sglang.srt.hf_transformers "
                    "sglang.srt.layers sglang.srt.multimodal sglang.srt.configs")
        class Mocks:
            def find_spec(self, name, path, target=None):
                needed = name in ("sglang.srt.configs", "sglang.srt.configs.unlimited_ocr_v2")
                if not needed and any(f"{name}.".startswith(f"{package}.") for package in LEFT_OUT.split()):
                    return importlib.machinery.ModuleSpec(name, self, is_package=True)
            def create_module(self, spec):
                return MagicMock(__path__=[], __spec__=spec, __version__="9.9.9")
            def exec_module(self, module):
                pass
        sys.meta_path.insert(0, Mocks())
        from sglang.srt.arg_groups import cuda_graph_hook, memory_hook
        from sglang.srt.server_args import ServerArgs
        from sglang.srt.utils import device
        device.is_cuda = lambda: True
        model = MagicMock(is_multimodal=False, context_len=32768)
        memory_hook.model_config_of, memory_hook.use_mla_backend = lambda _: model, lambda _: False
        import sglang.srt.arg_groups.model_overrides.nemotron_decision as other_model
        other_model.apply_nemotron_decision_prefill_defaults = MagicMock()
        other_model.nemotron_decision_activation_reserve_mb = MagicMock(return_value=None)

        for mib, given in [(9600, None), (39360, None), (3456, None), (9600, 0.8), ("x", None)]:
            os.environ.update(GPUSHARE_MEMORY_MIB=str(mib), GPUSHARE_MEMORY_FRACTION=str(mib != "x" and mib / 80000))
            arguments = ServerArgs(model_path="dummy", device="cuda", mem_fraction_static=given)
            arguments.resolve_once()
            cuda_graph_hook.parse_cuda_graph_config(arguments)
            memory_hook.handle_gpu_memory_settings(arguments)
            memory_hook.handle_mem_fraction_static(arguments)
            chosen = memory_hook.resolving_view(arguments)
            print("=", chosen.mem_fraction_static, chosen.chunked_prefill_size)
    """
    variables = {"PATH": f"{own.folder}/bin:{os.environ['PATH']}", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ""}
    variables["PYTHONPATH"] = os.environ.get("GPUSHARE_TEST_ENGINES", "")
    lines = last_lines(own, program, hooks_may_fail=True, HOME=str(own.folder), **variables)
    small, large, tiny, given, unsized = ((float(line.split()[0]), int(line.split()[1])) for line in lines)

    # It keeps 1 - fraction of free memory for activations, which it puts at 1.5 MiB for each token of a chunk.
    def fits(mib, fraction, chunk):
        return fraction > 0 and mib * (1 - fraction) >= 1.5 * chunk

    assert fits(9600, *small) and fits(39360, *large) and not fits(9600, *unsized), lines
    assert small[0] > 0.4 and large[0] > 0.7 and tiny[0] > 0.3, lines
    assert given == (0.8, small[1]) and tiny[1] == small[1] < large[1] < unsized[1]


@pytest.mark.parametrize("module", ["utils.py", "utils/common.py"])
def test_sglang_is_sized_where_older_versions_ask_for_the_cards_size(own, module):
    own.write(f"sglang/srt/{module}", "def get_nvgpu_memory_capacity(): return 80000.0")
    own.write("sglang/__init__.py", "")
    if "/" in module:
        own.write("sglang/srt/utils/__init__.py", "from .common import *")
    program = "from sglang.srt import utils; print('=', utils.get_nvgpu_memory_capacity())"
    assert last_lines(own, program) == ["9600.0"]
    assert last_lines(own, program, GPUSHARE_ENGINE_SIZING="off") == ["80000.0"]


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
