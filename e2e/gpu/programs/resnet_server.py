"""Serves ResNet-50 in fp16 at batch 1 from a CUDA graph, without a pause, and checks its answers against the CPU's."""

import signal
import sys
import time

import models
import torch
from gpu import Gpu, report


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    torch.set_grad_enabled(False)
    model = models.load("resnet")
    network, inputs = model.network.cuda().half(), [batch.cuda().half() for batch in model.inputs]
    batch, graph = inputs[0].clone(memory_format=torch.channels_last), torch.cuda.CUDAGraph()
    network(batch)
    with torch.cuda.graph(graph):
        output = network(batch)
    report(**Gpu().identify())
    served = 0
    while True:
        began, before, turn = time.monotonic(), served, served // 100 % 2
        batch.copy_(inputs[turn])
        for _ in range(500):
            graph.replay()
            torch.cuda.synchronize()
            served += 1
        rate = (served - before) / (time.monotonic() - began)
        assert models.error(output, model.answers[turn]) < models.TOLERANCE, "a wrong answer"
        report(served=served, rate=round(rate))


if __name__ == "__main__":
    main()
