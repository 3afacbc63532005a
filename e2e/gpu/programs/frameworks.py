"""frameworks.py NAME: does small work in one framework, and prints the errors of its answers against the CPU's."""

import json
import sys

import numpy as np

SHAPES = [(1, 768, 768), (49, 2048, 512), (128, 512, 2048), (197, 200, 72)]


def error(answer, right):
    answer, right = (np.asarray(array, dtype=np.float64) for array in (answer, right))
    return float(np.linalg.norm(answer - right) / np.linalg.norm(right))


def products(multiply):
    random = np.random.default_rng(1)
    for m, k, n in SHAPES:
        for dtype in (np.float16, np.float32):
            a, b = (random.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n)))
            yield error(multiply(a, b), a.astype(np.float64) @ b.astype(np.float64))


def resnet(prepare):
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    network, image = torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    right = network(image)
    network, image = (thing.to("cuda", torch.float16, memory_format=torch.channels_last) for thing in (network, image))
    run = prepare(network, image)
    first, second = run().cpu(), run().cpu()
    assert torch.equal(first, second), "the answer does not repeat"
    yield error(first, right)


def eager():
    return resnet(lambda network, image: lambda: network(image))


def graph():
    import torch

    def capture(network, image):
        network(image)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            output = network(image)
        return lambda: (output.zero_(), captured.replay(), output)[-1]

    return resnet(capture)


def profiled():
    """CUPTI changes the driver's dispatch table too. A capture breaks if the shim's hooks are lost."""
    import torch

    for _ in range(2):
        with torch.profiler.profile() as profile:
            yield from products(lambda a, b: (torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda()).cpu())
        print(sum(event.device_type.name == "CUDA" for event in profile.events()), "events", file=sys.stderr)
    yield from graph()


def compiled():
    import torch

    layers = torch.compile(lambda a, b: torch.relu(a) @ b - torch.relu(-a) @ b, dynamic=True)
    return products(lambda a, b: layers(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()).cpu())


def jax():
    import jax

    assert jax.default_backend() == "gpu"

    def many(a, b):
        """XLA runs so many steps as a graph, and updates that when its buffers move."""
        return sum((a * factor) @ (b / factor) for factor in (0.25, 0.5, 1, 2, 4, 8, 16, 32)) / 8

    for multiply in (jax.jit(lambda a, b: a @ b), *[jax.jit(many)] * 3):
        yield from products(multiply)


def cupy():
    import cupy

    return products(lambda a, b: (cupy.asarray(a) @ cupy.asarray(b)).get())


def triton():
    import torch
    from triton_kernel import double

    return products(lambda a, b: (double(torch.from_numpy(a).cuda()) @ torch.from_numpy(b).cuda()).cpu() / 2)


def generation():
    """The CPU scores the tokens that the GPU chose."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = GPT2LMHeadModel(GPT2Config(n_layer=3, vocab_size=4096, bos_token_id=0, eos_token_id=0)).eval()
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}
    made = model.half().cuda().generate(torch.arange(1, 9, device="cuda")[None], **options)
    right = model.float().cpu()(made.sequences.cpu()).logits[0, 7:-1]
    yield error(torch.cat(made.logits).cpu(), right)


if __name__ == "__main__":
    print(json.dumps(list(globals()[sys.argv[1]]())))
