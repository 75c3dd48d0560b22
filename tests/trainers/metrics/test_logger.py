"""The progress bar, wandb, and the warnings about memory and data."""

import os
import pty
import termios
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import wandb
from jobs import CPU_ONLY, rows, summary, train, wandb_rows
from toys import TOY, Noisy, during_step, rank, small, toy

from anyrank.trainers import Options
from anyrank.trainers.metrics import memory
from anyrank.trainers.metrics.memory import RankStats, ResourceWarnings, read_rank_stats, stats_columns
from anyrank.trainers.metrics.wandb_logger import WandbLogger, _has_login


def with_ballast_and_slow_data(recipe):
    memory.LASTING_SECONDS = 0
    recipe.model.ballast = b"x" * 2**29 * rank()
    return replace(recipe, train=Slow(recipe.train))


class Slow(Noisy):
    def __getitem__(self, index):
        time.sleep(0.05)
        return self.dataset[index]


def test_wandb_gets_one_run_with_every_ranks_memory_and_each_fault_one_warning(tmp_path):
    job = train(tmp_path, *TOY, "--epochs", 3, "--wandb", "offline", processes=2, hook=toy(with_ballast_and_slow_data))
    (run,) = (tmp_path / "wandb").glob("offline-run-*")
    logged = wandb_rows(run, "step,train/loss,memory/*,data/*")
    assert len(logged) == 15
    for remote, local in zip(logged, rows(tmp_path), strict=True):
        for name in ("step", "train/loss", "memory/rank0_mib", "memory/rank1_mib", "memory/imbalance", "data/wait_s"):
            assert remote[name] == pytest.approx(local[name])
        assert remote["memory/rank1_mib"] > remote["memory/rank0_mib"] + 256
        assert remote["memory/imbalance"] == pytest.approx(
            remote["memory/rank1_mib"] / remote["memory/rank0_mib"], 1e-3
        )
    assert job.output.count("warning: Rank 1 keeps") == job.output.count("Raise --workers") == 1
    assert len(summary(tmp_path)["warnings"]) == len(summary(tmp_path)["peak_memory_mib"]) == 2


@pytest.mark.parametrize("asked", [False, True])
def test_without_a_login_wandb_goes_offline_and_gets_pictures_only_on_request(asked, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    flags = [*small("uvae"), "--max-steps", 1, "--wandb", "online", *(["--wandb-images"] if asked else [])]
    assert "offline (no login)" in train(tmp_path, *flags).output
    (run,) = (tmp_path / "wandb").glob("offline-run-*")
    assert len(list(run.rglob("*.png"))) == asked


def test_an_offline_job_asks_to_be_added_to_its_run_on_syncing(tmp_path):
    with patch("anyrank.trainers.metrics.wandb_logger.WandBTracker") as tracker, patch("wandb.setup"):
        WandbLogger("wandb", Options(model="any", wandb="offline"), warn=print).start(tmp_path, "abc")
    assert {"mode": "offline", "id": "abc", "resume": "allow"}.items() <= tracker.call_args.kwargs.items()


def test_a_login_is_found_where_wandb_keeps_it(tmp_path, monkeypatch):
    settings = partial(SimpleNamespace, api_key=None, identity_token_file=None, base_url="http://localhost:8080")
    (tmp_path / "netrc").write_text("machine localhost:8080 login user password made-up")
    assert not _has_login(settings())
    assert _has_login(settings(api_key="made-up"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert _has_login(settings())
    assert not _has_login(settings(base_url="http://localhost:1"))


def with_broken_wandb(recipe, method):
    def fail(*_, **__):
        raise OSError("out of order")

    setattr(wandb if method == "init" else wandb.Run, method, fail)
    return recipe


@pytest.mark.parametrize("method", ["init", "log", "finish"])
def test_a_failure_of_wandb_does_not_stop_training(method, tmp_path):
    job = train(tmp_path, *TOY, "--epochs", 2, "--wandb", "offline", hook=toy(with_broken_wandb, method=method))
    assert job.output.count("wandb failed, and the run goes on without it: out of order") == 1
    assert (summary(tmp_path)["status"], len(rows(tmp_path))) == ("done", 10)


def test_the_death_of_wandbs_own_process_does_not_stop_training(tmp_path):
    job = train(tmp_path, *TOY, "--epochs", 2, "--wandb", "offline", hook=during_step(3, kill_own_children))
    assert job.output.count("killed 1") == 1
    assert (summary(tmp_path)["status"], len(rows(tmp_path))) == ("done", 10)


def kill_own_children():
    children = psutil.Process().children()
    for child in children:
        child.kill()
    print(f"killed {len(children)}")


def test_a_server_that_refuses_the_login_leaves_wandb_offline(tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        login = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        job = train(tmp_path, *TOY, "--wandb", "online", hook=toy(), env=CPU_ONLY | login | {"WANDB_MODE": "online"})
        server.shutdown()
    assert job.output.count("wandb cannot go online, so it stays offline") == 1
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def on_terminal(recipe, name):
    os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), 1)
    return replace(recipe, train=Slow(recipe.train))


def test_a_terminal_gets_one_bar_with_loss_speed_and_time_left(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    chunks = []

    def read():
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                chunks.append(chunk)

    (reader := threading.Thread(target=read, daemon=True)).start()
    train(tmp_path, *TOY, "--epochs", 2, processes=2, hook=toy(on_terminal, name=os.ttyname(terminal)))
    os.close(terminal)
    reader.join(10)
    shown = b"".join(chunks).decode()
    bars = [line for line in shown.split("\r") if "%|" in line and "epoch" in line]
    assert bars
    assert all("/10, loss " in bar and "samples/s" in bar and "left" in bar for bar in bars)
    assert shown.count("epoch 2/2  loss") == shown.count("done ") == 1


@pytest.mark.parametrize(
    ("readings", "warned"),
    [
        ([(1000, 3000)] * 9, 1),
        ([(1000, 3000), (1000, 3000), (1000, 1000)] * 5, 0),
        ([(10, 100)] * 9, 0),
        ([(9000, 10000)] * 9, 0),
    ],
)
def test_only_a_large_and_lasting_imbalance_is_worth_a_warning(readings, warned):
    diagnosis = ResourceWarnings()
    assert sum(len(diagnosis.check([RankStats(mib, mib) for mib in row], 5)) for row in readings) == warned


def test_a_gpus_readings_become_columns_and_a_stray_context_one_warning(monkeypatch):
    for name, mib in (("memory_allocated", 1), ("max_memory_allocated", 2), ("memory_reserved", 3)):
        monkeypatch.setattr(torch.cuda, name, lambda _, mib=mib: mib * 2**20)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: index < 2, raising=False)
    ranks, diagnosis = [RankStats(4, 4, 4), read_rank_stats(torch.device("cuda", 1))], ResourceWarnings()
    row = stats_columns(ranks, 1)
    assert [row[f"memory/rank1{kind}_mib"] for kind in ("", "_peak", "_reserved")] == [1, 2, 3]
    (warning,) = [*diagnosis.check(ranks, 1).values(), *diagnosis.check(ranks, 1).values()]
    assert "Rank 1 has started CUDA on GPU 0" in warning
