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
from .plan import MEMORY, PIPES, PLAIN, Activity, Round, Trial, Work, WorkerGroup, worker_numbers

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
        self.send(order)

    def send(self, message: Object) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def send_window(self, start: float, end: float, period: float, streams: int, is_delayed: bool) -> None:
        self.send({"start": start, "is_delayed": is_delayed, "end": end, "period": period, "streams": streams})

    def receive(self) -> Object:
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
        with closing(Worker(hosts["default"][0], self.order(WorkerGroup(Work("resnet"), 1), {}))) as worker:
            self.default = worker.receive()
            """What a worker of the default share is given."""

    def order(self, group: WorkerGroup, env: Object) -> Object:
        return {**asdict(group.work), "device": self._device, "streams": group.streams, "env": env | dict(group.env)}

    def _settings(self, group: WorkerGroup) -> Object:
        if group.share == PLAIN:
            return {**self.default["settings"], PIPES: f"/var/lib/gpushare/mps/{self.default['uuid']}/client"}
        return {MEMORY: f"0={self.default['total_mib'] // group.memory_part}M"} if group.memory_part else {}

    def _start(self, round: Round, workers: ExitStack) -> dict[WorkerGroup, list[Worker]]:
        groups = {}
        for share, hosts in self._hosts.items():
            for group, numbers in worker_numbers(round, share).items():
                order = self.order(group, self._settings(group))
                groups[group] = [workers.enter_context(closing(Worker(hosts[n % len(hosts)], order))) for n in numbers]
        for group, members in groups.items():
            for worker in members:
                worker.identity = worker.receive()
                if (worker.identity["mps"], worker.identity["uuid"]) != (group.through_mps, self.default["uuid"]):
                    raise WorkerFailed(f"{group} is not run as planned: {worker.identity}")
        return groups

    def run(self, round: Round) -> list[Object]:
        """A row of figures for each trial."""
        windows: dict[Trial, list[list[Window]]] = {trial: [] for trial in round.trials}
        with ExitStack() as workers:
            try:
                groups = self._start(round, workers)
            except WorkerFailed as failure:
                print(f"starting again, in case the last round's workers still held contexts or memory: {failure}")
                workers.close()
                time.sleep(3)
                groups = self._start(round, workers)
            for group in groups:
                _measure(Trial("", "warm-up", (Activity(group, group.count * group.streams),)), groups, 0.05)
            for repeat in range(round.repeats):
                for trial in round.trials[:: -1 if repeat % 2 else 1]:
                    time.sleep(round.pause)
                    windows[trial].append(_measure(trial, groups, round.seconds, repeat))

        def row(trial: Trial) -> Object:
            activities = []
            for activity, repeats in zip(trial.activities, zip(*windows[trial], strict=True), strict=True):
                if not activity.busy:
                    continue
                given = {
                    fact: groups[activity.group][0].identity[fact] for fact in ("mps", "multiprocessors", "settings")
                }
                activities.append(
                    {"share": activity.group.share, **given, **summarise(repeats, activity.group.work.batch)}
                )
            return {"table": round.table, "way": trial.way, "load": trial.load, "shifts": activities}

        return [row(trial) for trial in round.trials]


def _measure(trial: Trial, groups: dict[WorkerGroup, list[Worker]], seconds: float, repeat: int = 0) -> list[Window]:
    """Each repeat begins with the next worker, since their rates differ. A node has one monotonic clock."""
    start = time.monotonic() + LEAD
    opens, closes = start + WARM_UP, start + WARM_UP + seconds
    busy = [
        list(islice(cycle(groups[activity.group]), repeat, repeat + min(activity.busy, activity.group.count)))
        for activity in trial.activities
    ]
    for activity, workers in zip(trial.activities, busy, strict=True):
        for worker in workers:
            worker.send_window(start + activity.delay, closes, activity.period, activity.busy, activity.delay > 0)
    answers = [[worker.receive() for worker in workers] for workers in busy]
    last_start = start + max(activity.delay for activity in trial.activities)

    def window(answers: list[Object]) -> Window:
        requests = [request for answer in answers for request in answer["requests"]]
        overrun = [answer["burst_until"] - last_start for answer in answers if answer["burst_until"]]
        wrong = max((answer["wrong"] for answer in answers), default="")
        return Window(opens, closes, requests, wrong, max(overrun, default=None))

    return list(map(window, answers))
