"""Ranks that lose each other all end, soon after --timeout, and each machine says why once."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from jobs import CPU_ONLY, free_port, rows, spawn, start_training, train
from toys import TOY, during_step, toy

from anyrank.launch import watchdog
from anyrank.launch.store import Store

FRESH_INTERPRETERS = True

ENDLESS = [*TOY, "--epochs", 10**6, "--checkpoint-every", 2]
SOON = 15  # Seconds: the timeout of 5, and a few more.


class Relay:
    """Forwards connections on loopback to a port. Once it is cut, it keeps them open but passes nothing on."""

    def __init__(self, target_port):
        self.target = ("127.0.0.1", target_port)
        self.is_cut = threading.Event()
        self.server = socket.create_server(("127.0.0.1", 0))
        self.port = self.server.getsockname()[1]
        self.sockets = [self.server]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.server.accept()
                upstream = socket.create_connection(self.target)
                self.sockets += [client, upstream]
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError):
            for chunk in iter(partial(source.recv, 65536), b""):
                if not self.is_cut.is_set():
                    sink.sendall(chunk)

    def close(self):
        for each in self.sockets:
            each.close()


def as_a_machine(rank, cut_marker):
    """Give this rank a host name of its own. gloo connects past the relay, so its traffic is cut here."""
    toy()()
    socket.gethostname = lambda: f"machine-{rank}"

    def stall_if_cut():
        while cut_marker.exists():
            time.sleep(1)

    def until_cut(function):
        def call(*args, **kwargs):
            stall_if_cut()
            try:
                return function(*args, **kwargs)
            finally:
                stall_if_cut()  # A rank that was already waiting must not hear of the other's exit either.

        return call

    dist.all_reduce = until_cut(dist.all_reduce)
    dist.Work.wait = until_cut(dist.Work.wait)  # Asynchronous all-reduces and the other collectives wait here.


def start_machine(rank, port, folder, *flags, env=None):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": str(rank)}
    env = CPU_ONLY | meeting | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} | (env or {})
    return start_training(folder / "run", *ENDLESS, *flags, hook=partial(as_a_machine, rank, folder / "cut"), env=env)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def cut_off(tmp_path):
    relays = []

    def start(*flags):
        port = free_port()
        first = start_machine(0, port, tmp_path, *flags).until(lambda: is_listening(port))
        relays.append(Relay(port))
        second = start_machine(1, relays[0].port, tmp_path, *flags)
        first.until_step(tmp_path / "run", 5)
        relays[0].is_cut.set()
        (tmp_path / "cut").touch()
        return first, second

    yield start
    for relay in relays:
        relay.close()


def test_both_machines_end_when_their_link_is_cut(cut_off, tmp_path):
    first, second = cut_off("--timeout", 5)
    for machine, other_rank in ((first, 1), (second, 0)):
        output = machine.wait(1, SOON).output
        assert output.count("anyrank: ") == output.count(f"rank {other_rank} does not answer") == 1
    steps = rows(tmp_path / "run")[-1]["step"] + 2
    assert "resumed at step" in train(tmp_path / "run", "--resume", "--max-steps", steps, hook=toy()).output


@pytest.mark.slow
def test_sigterm_ends_a_rank_that_is_cut_off_long_before_the_timeout(cut_off):
    for machine in cut_off():
        assert machine.send(signal.SIGTERM).wait(143, SOON).output.count("received SIGTERM") == 1


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_machine_whose_peer_never_arrives_ends_and_names_the_variables(rank, tmp_path):
    output = start_machine(rank, free_port(), tmp_path, "--timeout", 1).wait(1, SOON + 15).output
    assert output.count("could not join each other") == output.count("GLOO_SOCKET_IFNAME") == 1


@pytest.mark.slow
def test_both_machines_end_when_one_has_the_wrong_interface(tmp_path):
    port = free_port()
    first = start_machine(0, port, tmp_path, "--timeout", 5)
    second = start_machine(1, port, tmp_path, "--timeout", 5, env={"GLOO_SOCKET_IFNAME": "absent0"})
    for machine in (first, second):
        output = machine.wait(1, SOON + 15).output
        assert output.count("could not join each other") == 1
        assert "Traceback" not in output


@pytest.mark.slow
def test_a_stopped_main_rank_ends_the_others_and_is_named(tmp_path):
    job = start_training(tmp_path, *ENDLESS, "--timeout", 5, processes=3, hook=toy()).until_step(tmp_path, 3)
    job.send(signal.SIGSTOP, job.processes[:1])
    job.until(lambda: job.family() == job.processes[:1], SOON)
    assert job.output.count("anyrank: ") == job.output.count("rank 0 does not answer") == 1


def hang_after_sigterm():
    watchdog.SIGTERM_GRACE_SECONDS = 1
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


def test_sigterm_ends_a_rank_whose_step_hangs(tmp_path):
    output = (
        start_training(tmp_path, *ENDLESS, processes=2, hook=during_step(4, hang_after_sigterm)).wait(143, 40).output
    )
    assert output.count("received SIGTERM, but is stuck at") == output.count("in hang_after_sigterm") == 1


def use_the_store_in_two_jobs():
    torch.distributed.init_process_group("gloo")
    first = Store(2)
    first.set("collectives/0", "of the first job")
    torch.distributed.barrier()
    assert (first.get("collectives/0"), Store(2).get("collectives/0")) == ("of the first job", None)
    torch.distributed.barrier()


def test_a_job_never_reads_what_an_earlier_job_of_its_program_has_stored():
    assert len(spawn(use_the_store_in_two_jobs, processes=2).wait().processes) == 2
