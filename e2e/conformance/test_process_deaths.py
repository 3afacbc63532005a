"""What the death of a client, a server or a daemon does to the others."""

import os
import signal
import time

from driver import Error, eventually

KERNEL_SECONDS = 1


def launch_kernels(victim, neighbour):
    """Both have a kernel in flight; the neighbour's outlasts the victim's."""
    assert victim(f"gpu.launch_long({KERNEL_SECONDS})") is None
    assert neighbour(f"gpu.launch_long({KERNEL_SECONDS + 0.5})") is None
    time.sleep(0.05)


def test_killing_an_idle_client_harms_no_one(attached):
    victim, neighbour = attached(), attached()
    neighbour("gpu.launch_long(0.5)")
    victim.kill()
    assert neighbour("gpu.compute()") is None


def test_killing_a_client_with_a_kernel_in_flight_breaks_its_neighbour(attached):
    victim, neighbour = attached(), attached()
    victim("gpu.launch_long(10)")
    neighbour("gpu.launch_long(10)")
    time.sleep(0.05)
    victim.kill()
    assert neighbour("gpu.compute()") == Error(700)


def test_holding_its_descriptors_until_the_kernel_has_ended_saves_the_neighbour(daemon, attached, nvml):
    victim, neighbour = attached(), attached()
    victim("gpu.allocate(1024)")
    with victim.descriptors_held():
        launch_kernels(victim, neighbour)
        victim.kill()
        eventually(lambda: daemon.clients() == {neighbour.pid})
        assert neighbour("gpu.compute()") is None
        assert nvml.processes()[victim.pid] > 1024
    eventually(lambda: victim.pid not in nvml.processes())
    assert neighbour("gpu.compute()") is None
    assert daemon.status() == "ACTIVE"


def test_closing_the_descriptors_too_soon_still_breaks_the_neighbour(attached):
    victim, neighbour = attached(), attached()
    with victim.descriptors_held():
        victim("gpu.launch_long(10)")
        neighbour("gpu.launch_long(10)")
        victim.kill()
        time.sleep(0.3)
        assert neighbour("code('cuStreamQuery', None)") == 600
    assert neighbour("gpu.compute()") == Error(700)


def test_a_terminated_client_can_be_killed_safely(daemon, attached):
    victim, neighbour = attached(), attached()
    command = f"terminate_client {daemon.server()} {victim.pid}"
    launch_kernels(victim, neighbour)
    assert daemon.ask(command) == "0"
    assert victim("gpu.synchronize()") == Error(810)
    victim.kill()
    assert neighbour("gpu.compute()") is None
    eventually(lambda: daemon.clients() == {neighbour.pid})
    assert daemon.ask(command) == f"Invalid process {victim.pid}!\n1"


def test_a_fault_reaches_every_client_of_one_server_until_the_last_has_exited(daemon, attached, new_daemon, new_client):
    culprit, idle = attached(), attached()
    elsewhere = new_client(new_daemon().folder)
    elsewhere.start()
    server = daemon.server()

    with culprit.descriptors_held():
        assert culprit("gpu.illegal_access()") == Error(700)
        eventually(lambda: daemon.status() == "FAULT")
        eventually(lambda: "] Server is handling a fatal GPU error." in daemon.log())
        assert elsewhere("gpu.compute()") is None
        culprit.kill()
        assert new_client(daemon.folder)("code('cuInit', 0)") == 807
        assert idle("gpu.compute()") == Error(700)
        idle.kill()
        eventually(lambda: daemon.status() == "ACTIVE")
    assert attached()("gpu.compute()") is None
    assert daemon.server() == server


def test_a_killed_server_is_replaced_for_the_next_client(daemon, attached, nvml):
    old = attached()
    server = daemon.server()
    os.kill(server, signal.SIGKILL)
    eventually(lambda: daemon.ask("get_server_list") == "")
    eventually(lambda: f"] Server {server} exited" in daemon.log())
    assert attached()("gpu.compute()") is None
    assert daemon.server() != server
    assert old.pid in nvml.processes("MPSCompute")


def test_a_killed_daemon_breaks_its_clients_and_new_ones_run_outside_mps(daemon, attached, new_daemon, new_client):
    old = attached()
    daemon.process.kill()
    daemon.process.wait()
    eventually(lambda: old("gpu.compute()") == Error(806))
    answer = daemon.run("get_server_list")
    assert (answer.returncode, answer.stderr) == (1, "Cannot find MPS control daemon process\n")
    assert not new_client(daemon.folder).start()["mps"]

    old.kill()
    daemon.stop()
    assert new_client(new_daemon(folder=daemon.folder).folder).start()["mps"]
