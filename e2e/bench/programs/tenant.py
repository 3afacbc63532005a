"""Runs inference on command. It imports PyTorch once, and forks a worker for each connection before CUDA starts.

The lines are JSON. The first says what to load, and is answered with what the worker got from CUDA. Each later one
names a window of time, and is answered with the requests served in it. The worker ends with its connection.
Or the first names a function of shim_costs.py, and is answered with its value.
"""

import gc
import json
import os
import signal
import socket
import time
import traceback
from typing import Any, TextIO

import models
import shim_costs
import torch
from gpu import Gpu, report
from multiprocessors import Marker

Message = dict[str, Any]
Request = tuple[float, float, float]
"""When it was due, when it began and when it was answered."""


class Lane:
    """Serves one request at a time, on a CUDA stream of its own."""

    burst_until = 0.0

    def __init__(self, network: torch.nn.Module, batch: torch.Tensor, graph: bool) -> None:
        self.network, self.input = network, batch
        self.stream = torch.cuda.Stream() if batch.is_cuda else None
        self.graph = None
        self.settle()
        for _ in range(2):
            self.begin()
            self.finish()
        if graph and self.stream is not None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = network(batch)

    def begin(self) -> None:
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        if self.graph is not None:
            self.graph.replay()
        else:
            self.output = self.network(self.input)

    def is_done(self) -> bool:
        return self.stream is None or bool(self.stream.query())

    def finish(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def settle(self) -> None:
        if self.stream is not None:
            torch.cuda.synchronize()


class WatchingLane(Lane):
    """Notes when the last request ended before which a kernel had every SM."""

    def __init__(self, network: torch.nn.Module, batch: torch.Tensor, graph: bool) -> None:
        self.marker = Marker()
        self.all_sms, self.is_bursting = self.marker.identify()["multiprocessors"], False
        super().__init__(network, batch, graph)

    def begin(self) -> None:
        self.is_bursting = self.marker.count(self.marker.kernel) == self.all_sms
        super().begin()

    def finish(self) -> None:
        super().finish()
        if self.is_bursting:
            self.burst_until = time.monotonic()


def load(model: models.Model, order: Message) -> list[Lane]:
    def place(thing: Any, halve: bool = True) -> Any:
        return thing.to(order["device"], torch.float16 if halve and order["device"] == "cuda" else None)

    def batch() -> torch.Tensor:
        one = place(model.inputs[0], model.inputs[0].is_floating_point())
        whole = torch.cat([one] * order["batch"])
        return whole.contiguous(memory_format=torch.channels_last) if whole.dim() == 4 else whole

    network = place(model.network)
    kind = WatchingLane if order["watches_burst"] else Lane
    return [kind(network, batch(), order["graph"]) for _ in range(order["streams"])]


def serve(lanes: list[Lane], start: float, end: float, period: float) -> list[Request]:
    """Keeps a request in each lane; with a `period`, one falls due that often. It spins, since sleeping is inexact."""
    requests: list[Request] = []
    pending: dict[Lane, tuple[float, float]] = {}
    due = start
    while not requests or pending:
        for lane in lanes:
            if lane in pending:
                # Waiting for one lane would leave the others idle.
                if len(lanes) > 1 and not lane.is_done():
                    continue
                lane.finish()
                requests.append((*pending.pop(lane), time.monotonic()))
                due = due + period if period else requests[-1][2]
            if due < end:
                while (now := time.monotonic()) < due:
                    pass
                pending[lane] = (due if period else now, now)
                lane.begin()
    return requests


def work(model: models.Model, order: Message, line: TextIO) -> None:
    def answer(**facts: object) -> None:
        print(json.dumps(facts), file=line, flush=True)

    try:
        for name, value in order["env"].items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if "measure" in order:
            return answer(value=getattr(shim_costs, order["measure"])(*order["arguments"]))
        identity = Gpu().identify()
        lanes = load(model, order)
        gc.disable()
        if order.get("pinned"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        settings = {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "GPUSHARE_LEAN"))}
        answer(**identity, settings=settings, torch=torch.__version__)
        wrong = ""
        for turn, window in enumerate(map(json.loads, line)):
            busy = lanes[: window["streams"]]
            # These steps launch kernels too, which would end a neighbour's burst early.
            while window["is_delayed"] and time.monotonic() < window["start"]:
                pass
            # Only an answer computed in this window, from this window's input, is right.
            for lane in busy:
                lane.input.copy_(model.inputs[turn % 2].to(lane.input.device))
                lane.output.zero_()
                lane.settle()
            requests = serve(busy, window["start"], window["end"], window["period"])
            errors = [models.error(lane.output, model.answers[turn % 2]) for lane in busy]
            if not wrong and not all(error < models.TOLERANCE for error in errors):
                wrong = f"off by {errors}; {models.first_wrong_layer(busy[0].network, busy[0].input)}"
            answer(requests=requests, wrong=wrong, burst_until=lanes[0].burst_until)
    except Exception:
        answer(failure=traceback.format_exc())


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    models.load("resnet")
    server = socket.create_server(("", 0))
    report(port=server.getsockname()[1])
    while True:
        connection, _ = server.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection, connection.makefile("rw") as line:
            order = json.loads(line.readline())
            model = models.load(order["model"])
            gc.freeze()
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    work(model, order, line)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
