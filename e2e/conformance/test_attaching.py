"""How clients reach an MPS daemon, and what it says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from driver import Error, eventually

PROGRAMS = Path(__file__).parents[1] / "programs"
LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def test_the_daemon_starts_a_server_for_its_first_client_and_reports_both(daemon, attached, nvml):
    assert daemon.ask("get_server_list") == ""
    client = attached()
    assert (daemon.status(), daemon.clients()) == ("ACTIVE", {client.pid})
    assert set(nvml.processes()) == {daemon.server(), client.pid}
    assert set(nvml.processes("MPSCompute")) == {client.pid}
    assert daemon.ask("get_server_status 1") == "Server 1 not found"
    assert daemon.ask("nonsense") == 'Unknown command "nonsense"'

    # Once for cuInit, and once for the context.
    line = rf"^\[[-\d]+ [:.\d]+ Control +{daemon.process.pid}\] NEW CLIENT {client.pid} from user 0: (.*)$"
    expected = ["Server is not ready, push client to pending list", "Server already exists"]
    eventually(lambda: re.findall(line, daemon.log(), re.MULTILINE) == expected)


def test_a_multi_user_server_serves_three_users_at_once(daemon, new_client):
    clients = {uid: new_client(daemon.folder) for uid in (1000, 0, 2000)}
    for uid, client in clients.items():
        client(f"become({uid})")
        assert client.start()["mps"]
    assert [client("gpu.compute()") for client in clients.values()] == [None] * 3
    assert daemon.clients() == {client.pid for client in clients.values()}


def test_a_single_user_server_makes_a_second_user_wait_for_the_first(new_daemon, new_client):
    daemon = new_daemon(options=())
    first, second = new_client(daemon.folder), new_client(daemon.folder)
    first.start()
    second("become(1000)")
    second.send("start()")
    assert not second.answers_within(1)
    first.kill()
    assert second.receive()["mps"]


def test_the_control_socket_alone_admits_clients_and_queries_but_no_commands(daemon, new_client, new_folder):
    folder = new_folder()
    os.link(daemon.folder / "control", folder / "control")
    assert new_client(folder).start()["mps"]
    assert daemon.run("get_server_list", folder).stdout == f"{daemon.server()}\n"
    refusal = daemon.run("quit", folder)
    assert "Not enough privilege to execute quit command" in refusal.stdout + refusal.stderr
    assert daemon.status() == "ACTIVE"


def test_with_no_daemon_a_client_silently_runs_with_no_limits(new_client, nvml):
    client = new_client(**{LIMIT: "0=1G"})
    assert not client.start()["mps"]
    assert client("gpu.can_allocate(2048)")
    assert (set(nvml.processes()), nvml.processes("MPSCompute")) == ({client.pid}, {})


def test_a_server_takes_48_contexts(daemon, new_client):
    *clients, last = (new_client(daemon.folder, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="10") for _ in range(49))
    for client in clients:
        client.send("start()['mps']")
    assert [client.receive() for client in clients] == [True] * 48
    assert last("start()") == Error(808)

    with clients[0].descriptors_held():
        clients[0].kill()
        eventually(lambda: clients[0].pid not in daemon.clients())
        assert new_client(daemon.folder, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="10").start()["mps"]


def test_servers_start_and_stop_on_command_and_quit_stops_the_daemon(daemon):
    daemon.ask("start_server -uid 0")
    server = eventually(lambda: daemon.ask("get_server_list"))
    eventually(lambda: daemon.status() == "ACTIVE")
    daemon.ask(f"shutdown_server {server}")
    eventually(lambda: daemon.ask("get_server_list") == "")
    daemon.ask("quit")
    eventually(lambda: daemon.process.poll() is not None)


def test_a_symbolic_link_to_the_control_socket_admits_clients(daemon, new_client, new_folder):
    folder = new_folder()
    (folder / "control").symlink_to(daemon.folder / "control")
    assert new_client(folder).start()["mps"]


def test_a_missing_injection_library_is_ignored(attached):
    assert attached(CUDA_INJECTION64_PATH="/no/such/library.so")("gpu.compute()") is None


def test_a_newer_libcuda_works_alone_and_hangs_the_daemon_until_it_is_killed(daemon, new_client, environment, nvml):
    command = [sys.executable, PROGRAMS / "newer_libcuda.py", "sh", "-c", "echo $LD_LIBRARY_PATH"]
    real = {name: value for name, value in os.environ.items() if name == "NEWER_LIBCUDA"}
    if not real and not (Path(environment["LD_LIBRARY_PATH"]) / "simulated-gpu.sock").exists():
        pytest.skip("NEWER_LIBCUDA must name a folder with a forward-compatible libcuda")
    newer = {"LD_LIBRARY_PATH": subprocess.check_output(command, env=environment | real, text=True).strip()}
    assert not new_client(**newer).start()["mps"]

    culprit, neighbour = new_client(daemon.folder, **newer), new_client(daemon.folder)
    culprit.send("start()")
    eventually(lambda: f"NEW CLIENT {culprit.pid} " in daemon.log())
    assert not culprit.answers_within(1)
    neighbour.send("start()")
    assert not neighbour.answers_within(1) and not nvml.processes().get(culprit.pid)
    culprit.kill()
    assert neighbour.receive()["mps"]
