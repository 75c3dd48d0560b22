"""`make test-gpu`: runs every test that needs a GPU, and writes one file to attach to a bug report.

With --simulated, which is `make test-sim`, they run on the two simulated cards of tests/simulated_gpu.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parent.parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from simulated_gpu.environment import simulator_variables, why_unavailable  # noqa: E402

PACKAGES = {"accelerate", "numba", "numpy", "safetensors", "snntorch", "torch", "torchvision", "triton", "wandb"}
# Each runs up to three processes with a CUDA context of their own. A rank that waits in NCCL keeps its card busy, so
# more of them would only slow each other down.
MAX_WORKERS = 5
GPU_BYTES_PER_WORKER = 2 * 2**30

# No test starts after the first of these times, and none may take longer than the second. That makes under 10 minutes.
START_SECONDS = 400
TEST_SECONDS = 170

# The likeliest to matter come first, in case the time runs out.
FILES = ["kernels", "traps", "zoo", "waits", "recipes", "memory", "scripts", "faults", "pretence", "estimates"]


def describe_machine():
    versions = sorted({f"{each.name} {each.version}" for each in distributions() if each.name in PACKAGES})
    lines = [
        f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores",
        ", ".join(versions),
    ]
    lines.append(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
    for command in (["git", "describe", "--always", "--dirty"], ["nvidia-smi"]):
        try:
            lines.append(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20).stdout.strip())
        except (OSError, subprocess.TimeoutExpired):
            lines.append(f"{command[0]} did not answer")
    return "\n".join(lines)


def count_workers():
    workers = min(MAX_WORKERS, max(2, len(psutil.Process().cpu_affinity()) // 2))
    if torch.cuda.is_available():
        workers = min(workers, torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_WORKER)
    return max(1, workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other arguments go to pytest.")
    parser.add_argument("--simulated", action="store_true", help="Use two simulated cards, without a time limit.")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.txt"))
    options, for_pytest = parser.parse_known_args()
    if options.simulated and (reason := why_unavailable()):
        print(f"Skipped the tests on simulated GPUs: {reason}.")
        return 0
    if not options.simulated and not torch.cuda.is_available():
        print(f"torch sees no GPU, so nothing was tested. {parser.prog} --simulated runs the tests on simulated ones.")
        return 2

    words = [sys.executable, "-m", "pytest", *(f"tests/gpu/test_{name}_on_gpus.py" for name in FILES), "--tb=short"]
    words += [f"--numprocesses={count_workers()}", "--maxschedchunk=1", "--durations=5", "-p", "no:cacheprovider"]
    environment = dict(os.environ)
    environment.pop("ANYRANK_TEST_GPUS", None)
    if options.simulated:
        title = "The GPU tests, on two simulated cards. This is no result from a GPU."
        environment |= simulator_variables()
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        title = f"The GPU tests, on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        words += ["--verbose", f"--timeout={TEST_SECONDS}", f"--session-timeout={START_SECONDS}"]

    started = time.monotonic()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", encoding="utf-8") as report:

        def say(text):
            print(text, end="", flush=True)
            print(text, end="", flush=True, file=report)

        say(f"{title}\n{describe_machine()}\n\n")
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
        with subprocess.Popen([*words, *for_pytest], cwd=ROOT, env=environment, **output) as pytest:
            for line in pytest.stdout:
                say(line)
        say(f"\npytest ended with status {pytest.returncode} after {time.monotonic() - started:.0f} s.\n")
    print(f"The report is in {options.out}.")
    return pytest.returncode


if __name__ == "__main__":
    sys.exit(main())
