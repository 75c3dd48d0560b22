"""The machinery of `make test-gpu`, `make test-sim` and `make bench-gpu`."""

import sys

import pytest
import torch
from jobs import command
from simulated_gpu.environment import why_unavailable

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("program", ["tests/gpu/run.py", "benchmarks/gpu.py"])
def test_without_a_gpu_nothing_passes_for_a_gpus_result(program, tmp_path):
    if program.startswith("benchmarks"):
        pytest.importorskip("spikingjelly")
    job = command(sys.executable, program, "--out", tmp_path / "report").wait(2)
    assert "torch sees no GPU" in job.output
    assert not (tmp_path / "report").exists()


def test_without_a_c_compiler_the_simulated_tests_are_skipped_with_the_reason(tmp_path):
    words = [sys.executable, "tests/gpu/run.py", "--simulated", "--out", tmp_path / "report"]
    job = command(*words, env={"PATH": str(tmp_path)}).wait()
    assert f"Skipped the tests on simulated GPUs: {why_unavailable() or 'there is no C compiler'}." in job.output
    assert not (tmp_path / "report").exists()


@pytest.mark.long
@pytest.mark.skipif(bool(why_unavailable()), reason="needs the simulated GPUs")
def test_the_gpu_tests_go_on_past_a_failure_and_leave_one_report(tmp_path):
    (tmp_path / "planted.py").write_text(
        "def pytest_runtest_call(item):\n    assert 'bf16' not in item.name, 'a planted failure'\n"
    )
    words = ["--simulated", "--out", tmp_path / "report", "-p", "planted", "-k", "test_trains_and_resumes and hebbian"]
    command(sys.executable, "tests/gpu/run.py", *words, env={"PYTHONPATH": str(tmp_path)}).wait(1)
    report = (tmp_path / "report").read_text()
    assert report.startswith("The GPU tests, on two simulated cards. This is no result from a GPU.")
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    assert "a planted failure" in report
    assert "1 failed, 2 passed" in report
