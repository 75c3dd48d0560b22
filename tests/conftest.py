import functools
import os
import signal
import tarfile
from pathlib import Path

import pytest

os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # as the command sets it, before torch loads

import gpus  # This hides the GPUs from every test that does not ask for them.
from files import small_sets
from forked_ranks import FORKING_SUBPROCESS
from hypothesis import settings
from jobs import ROOT, Job, train
from toys import SMALL_DATA, small

from anyrank.launch import spawn

# Under nohup, or in the background of a script, these are ignored. The jobs that tests send them to would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test sees the user's wandb login, Accelerate config or cache, and none goes online."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("WANDB_", "ACCELERATE_", "SLURM_", "MASTER_", "OMP_")):
                patch.delenv(name)
        for name in ("ANYRANK_CACHE", "HF_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name.lower()))
        (home / "netrc").touch()
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session", autouse=True)
def small_data(tmp_path_factory):
    SMALL_DATA.update(small_sets(tmp_path_factory.mktemp("small")))


@pytest.fixture(autouse=True)
def no_job_left_running():
    yield
    while Job.started:
        Job.started.pop().kill()


@pytest.fixture(scope="module", autouse=True)
def quick_launches(request):
    """A file that tests the launch itself sets FRESH_INTERPRETERS, and gets what users get."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "FRESH_INTERPRETERS", False) and (gpus.IS_SIMULATED or not gpus.COUNT):
            patch.setattr(spawn, "subprocess", FORKING_SUBPROCESS)
        yield


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if mark.args[0] > gpus.COUNT:
            pytest.skip(f"needs {mark.args[0]} CUDA device(s)")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Finds a file of real data or reference outputs beside the checkout, and unpacks it if it is an archive."""

    def find(name):
        path = ROOT.parent / "shared" / name
        if not path.exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
        if not name.endswith(".tar.gz"):
            return path
        folder = tmp_path_factory.mktemp(Path(name).parent.name)
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return find


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Returns the folder of a small finished run of a zoo model. Tests must not change it."""

    @functools.cache
    def trained(model):
        train(out := tmp_path_factory.mktemp(model), *small(model), "--precision", "fp64", "--lr", 0.01)
        return out

    return trained
