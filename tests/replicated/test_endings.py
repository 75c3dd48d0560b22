"""Under `anyrank run`, a script ends as it does under Python. If the ranks part, it ends with the line."""

import signal
import textwrap

import pytest
from jobs import ACCELERATE, CPU_ONLY, command, free_port
from running_scripts import RUN, run_in

PREAMBLE = """\
import os, psutil, signal, sys, time, torch
from torch import nn
torch.manual_seed(0)
is_follower = os.getsid(0) == psutil.Process().pid  # anyrank does not share this.
model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(x=None):
    model(torch.rand(8, 2) if x is None else x).prod().backward()
    optimizer.step()
def train():
    for number, x in enumerate(torch.utils.data.DataLoader(torch.rand(10**6, 2), 8, num_workers=1)):
        step(x)
        if number == 3:
            print("training", flush=True)
        yield
"""
slow = pytest.mark.slow


def write(folder, text):
    script = folder / "script.py"
    script.write_text(PREAMBLE + textwrap.dedent(text))
    return script


def place_of(script):
    (number,) = [number for number, line in enumerate(script.read_text().splitlines(), 1) if line.endswith("# here")]
    return f"script.py:{number}"


def start(folder, text):
    job = command(*RUN, write(folder, text), "--processes", 2, cwd=folder)
    job.until(lambda: "training" in job.output or job.poll() != [None])
    assert len(job.family()) >= 2, job.output
    return job


def assert_nothing_is_left(job):
    job.until(lambda: not job.family(), seconds=2)


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("step()\nstep(torch.ones(8, 3))", 1),
        pytest.param("step()\nsys.exit(7)", 7, marks=slow),
        pytest.param("step()\nsys.exit('a message')", 1, marks=slow),
        pytest.param("def broken(:", 1, marks=slow),
    ],
)
def test_a_failure_is_shown_once_and_as_python_shows_it(text, status, tmp_path):
    plain, split = (run_in(tmp_path, write(tmp_path, text), processes=each, status=status) for each in (None, 2))
    assert split.stderr == plain.stderr


def test_one_process_is_plain_python(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, time\nprint(sys.argv[1:], 'torch' in sys.modules, time.time)\n1 / 0")
    plain, alone = (run_in(tmp_path, script, "--help", processes=each, status=1) for each in (None, 1))
    assert (alone.stdout, alone.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=slow), pytest.param(signal.SIGKILL, marks=slow), signal.SIGTERM]
)
def test_a_signal_ends_all_processes(number, tmp_path):
    job = start(tmp_path, "for _ in train(): pass")
    assert len(job.family()) == 3
    job.send(number, job.processes).wait(-number, seconds=10)
    assert job.output.count("KeyboardInterrupt") == (number == signal.SIGINT)
    assert "anyrank" not in job.output
    assert_nothing_is_left(job)


@slow
def test_a_script_may_catch_ctrl_c_and_go_on_with_all_ranks(tmp_path):
    text = """
    try:
        for _ in train(): pass
    except KeyboardInterrupt:
        step()
        torch.save(model.state_dict(), "weights.pt")
    """
    job = start(tmp_path, text)
    assert "2 processes ran" in job.send(signal.SIGINT, job.processes).wait(0, seconds=15).output
    assert (tmp_path / "weights.pt").exists()


@slow
def test_a_scripts_own_handler_runs_at_the_same_step_on_all_ranks(tmp_path):
    text = """
    stops = []
    signal.signal(signal.SIGUSR1, lambda *_: stops.append(1))
    print("training", flush=True)
    while not stops:
        step()
    print("stopped", len(stops))
    """
    job = start(tmp_path, text).send(signal.SIGUSR1).wait(0, seconds=15)
    assert "stopped 1\nanyrank: 2 processes ran" in job.output


@slow
def test_ctrl_c_reaches_a_script_that_never_meets(tmp_path):
    job = start(tmp_path, "print('training', flush=True)\nwhile True: pass")
    job.send(signal.SIGINT, job.processes).wait(-signal.SIGINT, seconds=10)
    assert_nothing_is_left(job)


PARTINGS = {
    "a branch": ("step()\nif is_follower:\n    torch.save(1, 'x.pt')  # here\nstep()", "different ways"),
    "an early end": ("for _ in range(3 + is_follower):\n    model(torch.ones(8, 2))  # here", "different ways"),
    "a long sleep": ("if is_follower:\n    time.sleep(10**6)  # here\nstep()", "different ways"),
    "other data": ("for _ in range(9):\n    model(torch.rand(8, 2) + is_follower)  # here", "different arguments"),
    "another shape": ("model(torch.ones(8 + is_follower, 2))  # here", "different shapes"),
    "another draw": ("torch.rand(1 + is_follower)\nmodel(torch.ones(8, 2))  # here", "different random generators"),
    "another rate": (
        "optimizer.param_groups[0]['lr'] += is_follower\nstep()\ntorch.save(model.state_dict(), 'x.pt')  # here",
        "different weights",
    ),
    "an exception": ("step()\nassert not is_follower  # here\nstep()", "Only rank 1 has failed"),
    "a death": ("step()\ntime.sleep(1); is_follower and os.abort()  # here\nstep()", "ended by SIGABRT"),
    "BatchNorm for some rows": (
        """
        class Rare(nn.Linear):
            def forward(self, x):
                if x.max() > 5:
                    x = model[1](x)  # here
                return super().forward(x)
        net = Rare(2, 2)
        net.norm = model[1]
        x = torch.rand(8, 2)
        for _ in range(3):
            net(x)
        x[-1] = 9
        net(x)
        """,
        "different ways",
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "other data")) for name in PARTINGS])
def test_ranks_that_part_end_the_job_with_the_line(name, tmp_path):
    text, message = PARTINGS[name]
    script = write(tmp_path, text)
    job = command(*RUN, script, "--processes", 2, cwd=tmp_path)
    job.until(lambda: len(job.family()) > 1).wait(1, seconds=60)
    assert job.output.count(message) == 1
    assert place_of(script) in job.output.replace('", line ', ":")
    assert not (tmp_path / "x.pt").exists()
    assert_nothing_is_left(job)


@slow
@pytest.mark.parametrize(
    "text",
    [
        "try:\n    torch.distributed.init_process_group('gloo')  # here\nexcept BaseException: pass",
        "rank = int(os.environ['LOCAL_RANK'])  # here",
        "torch.multiprocessing.spawn(print, nprocs=2)  # here",
        "import accelerate\naccelerate.Accelerator()  # here",
    ],
)
def test_a_distributed_script_is_refused(text, tmp_path):
    script = write(tmp_path, text)
    stderr = run_in(tmp_path, script, processes=2, status=2).stderr
    assert stderr.count(f"{place_of(script)}: The script is already distributed") == 1
    assert "anyrank check" in stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [(["missing.py"], "Cannot read missing.py"), ([__file__, "--epochs", "3"], "-- --epochs 3")],
)
def test_bad_input_is_refused_at_once(words, message):
    assert message in command(*RUN, *words).wait(2).output


@slow
def test_under_accelerate_launch_on_one_machine_and_on_two(tmp_path):
    script = write(tmp_path, "step()\nstep()\nprint(f'weight {model[0].weight.sum():.5f}')")
    expected = run_in(tmp_path, script).stdout
    run = ["-m", "anyrank", "run", script]
    one = command(*ACCELERATE, "--cpu", "--num_processes", 2, *run, cwd=tmp_path).wait()

    meeting = ["--multi_gpu", "--num_processes", 2, "--num_machines", 2, "--main_process_ip", "127.0.0.1"]
    meeting += ["--main_process_port", free_port()]
    first, second = (command(*ACCELERATE, *meeting, "--machine_rank", each, *run, env=CPU_ONLY) for each in (0, 1))
    for job in (one, first.wait()):
        assert job.output.count(expected) == job.output.count("2 processes ran the script") == 1
    assert expected not in second.wait().output
