"""PyTorch and NumPy in host memory, with the simulated driver for CUDA."""

import pytest
from sandbox import RESTARTED, our_lines


def test_private_arrays_are_copied_and_shared_ones_stay_shared(own):
    program = """
        import numpy, torch
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(3), numpy.random.seed(4)
        shared, base, array = torch.zeros(2).share_memory_(), torch.zeros(4), mp.Array("d", 3)
        view, window = base[2:], numpy.frombuffer(array.get_obj())[1:]
        @torch.no_grad()
        def work(touch, model):
            touch()
            shared[0], view[0], window[0] = 5, 1, 3
            print(model(base), base, torch.backends.cudnn.benchmark, torch.rand(1), numpy.random.rand(), flush=True)
        touch = gpu if "gpu" in sys.argv else str
        touch()
        child = mp.Process(target=work, args=(touch, torch.nn.Linear(4, 1)))
        child.start(), child.join()
        print(shared, base, array[:], child.exitcode)
    """
    assert own.output(program, "gpu") == own.output(program, mode=None)


def test_only_loader_workers_that_use_the_gpu_are_spawned(own):
    program = """
        import torch
        class Model(torch.nn.Linear):
            def collate(self, rows): return torch.stack(rows)
            def forward(self, rows): return gpu(torch.stack(rows))
        model, rows = gpu(Model(1, 1)), list(torch.arange(4.0))
        for collate in (torch.stack, model.collate, model):
            print([batch.tolist() for batch in torch.utils.data.DataLoader(rows, 2, num_workers=1, collate_fn=collate)])
    """
    result = own.run(program, GPUSHARE_PYTHON_VERBOSE="1")
    assert result.stdout == "[[0.0, 1.0], [2.0, 3.0]]\n" * 3
    assert ["is spawned" in line for line in our_lines(result.stderr) if RESTARTED not in line] == [False, False, True]


VIEWS = """
import array, numpy, pandas, torch
flat, tensor, raw, objects = numpy.zeros(6), torch.zeros(4), array.array("d", [0, 0]), numpy.array(["a", "b"], object)
shared, frame = torch.zeros(2).share_memory_(), pandas.DataFrame({"a": [1.5, 2.5], "b": ["x", "y"]})
views = [flat[:2], flat[::-2], flat.reshape(2, 3).T, torch.from_numpy(flat)[1:], tensor.numpy()[1:], objects[1:],
         numpy.frombuffer(raw), numpy.ma.masked_array(flat, [1, 0] * 3), numpy.broadcast_to(flat[:1], 2), frame["b"]]
window, own, weight = shared.numpy(), numpy.ones(2), torch.ones(1, requires_grad=True)
(weight * 3).sum().backward()
def work(touch):
    touch()
    flat[:], tensor[:], raw[0], objects[1], window[0] = range(6), 2, 3, "c", 4
    print(views, frame, own.flags.owndata, weight.grad, flush=True)
touch = gpu if "gpu" in sys.argv else str
child = mp.Process(target=work, args=(touch,))
touch(), child.start(), child.join()
print(shared, flat, child.exitcode)
"""


def test_views_stay_views(own):
    assert own.output(VIEWS, "gpu") == own.output(VIEWS, mode=None)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_large_map_is_not_copied(own, on_gpu):
    with open(own.folder / "large", "wb") as file:
        file.write(b"\7"), file.truncate(3 << 30)
    program = """
        import numpy
        data = numpy.memmap("large", mode="r")
        def work(on_gpu):
            peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
            return gpu(int(data[0])) if on_gpu else int(data[0]), type(data).__name__, peak < 300_000
        with mp.Pool(gpu(1)) as pool:
            print(pool.apply(work, [sys.argv[1] == "True"]))
    """
    assert own.output(program, str(on_gpu)) == "(7, 'memmap', True)"
