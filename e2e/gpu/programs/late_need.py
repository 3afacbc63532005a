"""late_need.py KIND: a child needs the GPU under a condition that no one can know beforehand. Prints PASS."""

import multiprocessing
import sys
import zlib

import arrays


def is_late(number):
    return zlib.adler32(bytes(number)) >> 16 >= 3


def in_pool(framework):
    global scale, weights, total
    weights, total = arrays.on_gpu(framework, [1, 2]), 0

    def scale(number):
        global total
        total += number
        return total, arrays.times(framework, weights, number) if is_late(number) else [number, 2 * number]

    scale.__qualname__ = "scale"
    with multiprocessing.Pool(1) as pool:
        got = pool.map_async(scale, range(6), 1).get(60)
    assert got == [(sum(range(n + 1)), [n, 2 * n]) for n in range(6)], got


def in_loader():
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            row = torch.full((2,), float(index))
            return (row.cuda() * weights).cpu() if is_late(index) else row * 2

    weights = torch.full((2,), 2.0, device="cuda")
    got = [batch.tolist() for batch in torch.utils.data.DataLoader(Rows(), num_workers=2, timeout=60)]
    assert got == [[[2.0 * index] * 2] for index in range(12)], got


def in_server():
    import torch

    def serve(requests, answers):
        print("ready", flush=True)
        for number in iter(requests.get, None):
            answers.put(model(torch.ones(1, 2, device="cuda")).item() if is_late(number) else -1)

    model = torch.nn.Linear(2, 1).cuda()
    requests, answers = multiprocessing.Queue(), multiprocessing.Queue()
    child = multiprocessing.Process(target=serve, args=(requests, answers))
    child.start()
    got = [requests.put(number) or answers.get(timeout=60) for number in range(5)]
    requests.put(None), child.join()
    assert got == [-1] * 3 + [model(torch.ones(1, 2, device="cuda")).item()] * 2, got


def through_a_view():
    import numpy
    import torch

    global work
    flat = numpy.zeros(4)
    head = flat[:2]

    def work(number):
        flat[:] = 1
        return torch.from_numpy(head).cuda().sum().item() if is_late(number) else float(head.sum())

    work.__qualname__ = "work"
    torch.zeros(1, device="cuda")
    with multiprocessing.Pool(1) as pool:
        got = pool.map_async(work, [0, 5], 1).get(60)
    assert got == [2.0, 2.0], got


def in_datasets():
    import datasets
    import torch

    datasets.disable_progress_bars()
    weights = torch.ones(2, device="cuda")
    rows = datasets.Dataset.from_dict({"x": list(range(8))})
    got = rows.map(lambda row: {"y": (weights * row["x"]).sum().item()}, num_proc=2)
    assert list(got["y"]) == [2.0 * x for x in range(8)], got


KINDS = {"loader": in_loader, "server": in_server, "view": through_a_view, "datasets": in_datasets}
KINDS[sys.argv[1]]() if sys.argv[1] in KINDS else in_pool(sys.argv[1])
print("PASS")
