"""The manual's SLURM script, with mocks of SLURM's commands that run two nodes on this machine."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from jobs import CPU_ONLY, ROOT, command, free_port, rows, summary
from torch.distributed.launcher import LaunchConfig
from toys import small

FRESH_INTERPRETERS = True

STAND_INS = {
    "srun": 'for node in 0 1; do SLURM_NODEID=$node "$@" & tasks="$tasks $!"; done; echo $tasks >tasks\n'
    "for task in $tasks; do wait $task; status=$?; done; exit $status",
    "scancel": '[ "$*" = "--signal=TERM 7.0" ] && kill -TERM $(cat tasks)',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$*" >requeued; fi',
}


SCRIPT = re.search(r"```bash\n(.*?)```", (ROOT / "docs/guides/launching.md").read_text(), re.DOTALL)[1]


def test_the_launcher_waits_for_nearly_as_long_as_slurm_signals_early(monkeypatch):
    monkeypatch.setenv(*re.search(r"(?m)^export (TORCH\w+)=(.*)", SCRIPT).groups())
    config = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1)
    if not hasattr(config, "shutdown_timeout"):
        pytest.skip("needs a torch whose launcher has this setting")
    assert 0 < int(re.search(r"USR1@(\d+)", SCRIPT)[1]) - config.shutdown_timeout <= 15


@pytest.mark.slow
def test_the_script_saves_requeues_and_resumes(tmp_path):
    for name, body in {**STAND_INS, "job": SCRIPT}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = CPU_ONLY | {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_STEP_NUM_TASKS": "2"}
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    out = tmp_path / "runs/job"

    def submit(*flags):
        flags = [*small("snn"), "--epochs", 10**6, "--threads", 1, *flags]
        return command("./job", *flags, env=env | {"PORT": str(free_port())}, cwd=tmp_path)

    job = submit().until_step(out, 3)
    job.send(signal.SIGUSR1, job.processes).wait(143)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert (summary(out)["status"], summary(out)["processes"]) == ("stopped", 2)

    (tmp_path / "requeued").unlink()
    steps = summary(out)["steps"]
    assert f"resumed at step {steps}" in submit("--max-steps", steps + 2).wait().output
    assert [row["step"] for row in rows(out)] == list(range(1, steps + 3))
    assert not (tmp_path / "requeued").exists()
