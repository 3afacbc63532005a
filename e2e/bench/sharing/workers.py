"""Carries out a round: starts its workers, checks what CUDA gave them, and has them take turns."""

import json
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import cycle, islice

from harness import Object
from harness.waiting import TIMEOUT

from .figures import Window, summarise
from .hosts import Address
from .plan import MEMORY, PIPES, PLAIN, Crew, Round, Shift, Trial, Work, seats

LEAD = 0.015
"""Seconds for a command to reach every worker."""
WARM_UP = 0.045
"""Seconds of work before each window."""


class WorkerFailed(Exception):
    pass


class Worker:
    def __init__(self, address: Address, order: Object) -> None:
        self._socket = socket.create_connection(address, timeout=TIMEOUT / 4)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._answers = self._socket.makefile()
        self.identity: Object = {}
        self.tell(order)

    def tell(self, message: Object) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def hear(self) -> Object:
        answer: Object = json.loads(self._answers.readline() or '{"failure": "the worker died"}')
        if "failure" in answer:
            raise WorkerFailed(answer["failure"])
        return answer

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


class Bench:
    def __init__(self, hosts: dict[str, list[Address]], device: str) -> None:
        self._hosts, self._device = hosts, device
        with closing(Worker(hosts["default"][0], self._order(Crew(Work("resnet"), 1), {}))) as worker:
            self.default = worker.hear()
            """What a worker of the default share is given."""

    def _order(self, crew: Crew, env: Object) -> Object:
        return {**asdict(crew.work), "device": self._device, "streams": crew.streams, "env": env | dict(crew.env)}

    def _settings(self, crew: Crew) -> Object:
        if crew.share == PLAIN:
            return {**self.default["settings"], PIPES: f"/var/lib/gpushare/mps/{self.default['uuid']}/client"}
        return {MEMORY: f"0={self.default['total_mib'] // crew.memory_part}M"} if crew.memory_part else {}

    def _start(self, round: Round, workers: ExitStack) -> dict[Crew, list[Worker]]:
        crews = {}
        for share, hosts in self._hosts.items():
            for crew, numbers in seats(round, share).items():
                order = self._order(crew, self._settings(crew))
                crews[crew] = [workers.enter_context(closing(Worker(hosts[n % len(hosts)], order))) for n in numbers]
        for crew, members in crews.items():
            for worker in members:
                worker.identity = worker.hear()
                if (worker.identity["mps"], worker.identity["uuid"]) != (crew.through_mps, self.default["uuid"]):
                    raise WorkerFailed(f"{crew} is not run as planned: {worker.identity}")
        return crews

    def run(self, round: Round) -> list[Object]:
        """A row of figures for each trial."""
        windows: dict[Trial, list[list[Window]]] = {trial: [] for trial in round.trials}
        with ExitStack() as workers:
            try:
                crews = self._start(round, workers)
            except WorkerFailed as failure:
                print(f"starting again, in case the last round's workers still held contexts or memory: {failure}")
                workers.close()
                time.sleep(3)
                crews = self._start(round, workers)
            for crew in crews:
                _measure(Trial("", "warm-up", (Shift(crew, crew.count * crew.streams),)), crews, 0.05)
            for repeat in range(round.repeats):
                for trial in round.trials[:: -1 if repeat % 2 else 1]:
                    windows[trial].append(_measure(trial, crews, round.seconds, repeat))

        def row(trial: Trial) -> Object:
            shifts = []
            for shift, repeats in zip(trial.shifts, zip(*windows[trial], strict=True), strict=True):
                given = {fact: crews[shift.crew][0].identity[fact] for fact in ("mps", "multiprocessors", "settings")}
                shifts.append({"share": shift.crew.share, **given, **summarise(repeats, shift.crew.work.batch)})
            return {"table": round.table, "way": trial.way, "load": trial.load, "shifts": shifts}

        return [row(trial) for trial in round.trials]


def _measure(trial: Trial, crews: dict[Crew, list[Worker]], seconds: float, repeat: int = 0) -> list[Window]:
    """Each repeat begins with the next worker, since their rates differ. A node has one monotonic clock."""
    start = time.monotonic() + LEAD
    opens, closes = start + WARM_UP, start + WARM_UP + seconds
    busy = [
        list(islice(cycle(crews[shift.crew]), repeat, repeat + min(shift.busy, shift.crew.count)))
        for shift in trial.shifts
    ]
    for shift, workers in zip(trial.shifts, busy, strict=True):
        for worker in workers:
            worker.tell({"start": start, "end": closes, "period": shift.period, "streams": shift.busy})
    answers = [[worker.hear() for worker in workers] for workers in busy]
    return [
        Window(opens, closes, [r for answer in shift for r in answer["requests"]], max(a["wrong"] for a in shift))
        for shift in answers
    ]
