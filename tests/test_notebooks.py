"""anyrank in a real Jupyter kernel."""

import os
import time

import nbformat
import psutil
import pytest
from jobs import CPU_ONLY, DEADLINE, ROOT, free_port, rows, summary
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

SETUP = """
import torch, anyrank
from torch import nn
torch.set_num_threads(2)
(torch.rand(600, 600, requires_grad=True) @ torch.rand(600, 600)).exp().sum().backward()

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

def recipe(loss=lambda model, batch: (model(batch[0]) - 1).square()):
    return anyrank.Recipe(model=Net(), train=(torch.rand(10, 4),), val=(torch.rand(3, 4),), loss=loss)

EXACT = dict(precision="fp64", batch_size=4, epochs=2)
def gap(run, other):
    return max((run.model.state_dict()[name] - value).abs().max().item() for name, value in other.weights.items())

alone = anyrank.train(recipe, workers=1, **EXACT)
"""


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        self.manager, self.client = start_new_kernel(cwd=str(folder), env=os.environ | CPU_ONLY)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def start(self, code):
        return self.client.execute(code, stop_on_error=False)

    def collect(self, request):
        """What a cell printed or raised, and the kinds of what it displayed."""
        text, shown = "", []
        while True:
            message = self.client.get_iopub_msg(timeout=DEADLINE)
            content = message["content"] if message["parent_header"].get("msg_id") == request else {}
            text += content.get("text", "") + (
                f"RAISED {content['ename']}: {content['evalue']}" if "ename" in content else ""
            )
            shown += [kind for kind in content.get("data", ()) if kind != "text/plain"]
            if content.get("execution_state") == "idle":
                return text, shown

    def run(self, code):
        text, shown = self.collect(self.start(code))
        assert "RAISED" not in text, text
        return text, shown

    def children(self):
        return [each.cmdline() for each in self.process.children(recursive=True)]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        assert "epoch 2/2" in kernel.run(SETUP)[0]
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_trains_classes_from_cells_again_and_again_with_progress_and_one_plot(kernel):
    text, shown = kernel.run("two = anyrank.train(recipe, processes=2, **EXACT); two.plot()")
    assert "2 x cpu" in text
    assert "%|" in text
    assert shown == ["image/png"]
    kernel.run("""
assert type(two.model) is Net and gap(two, alone) < 1e-9 and len(two.history) == 2
again = anyrank.train(recipe, **EXACT | dict(precision="bf16"))
assert 1e-9 < gap(again, alone) < 0.1 and torch.get_num_threads() == 2
assert gap(anyrank.load(alone.folder), alone) == 0
""")
    assert not kernel.children()


@pytest.mark.slow
def test_a_ranks_error_is_raised_with_its_traceback(kernel):
    text, _ = kernel.collect(
        kernel.start("""
import os
def failing(model, batch):
    return model(batch[0]) * (1 / (os.environ["RANK"] == "0"))
anyrank.train(lambda: recipe(failing), processes=2)
""")
    )
    raised = text.partition("RAISED RunError: Training failed on rank 1.")[2]
    assert 'return model(batch[0]) * (1 / (os.environ["RANK"] == "0"))' in raised, text
    assert "ZeroDivisionError" in raised
    assert not kernel.children()


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_interrupt_saves_and_leaves_no_process(processes, kernel):
    out = kernel.folder / f"interrupted-{processes}"
    request = kernel.start(f"anyrank.train(recipe, epochs=10**6, workers=1, processes={processes}, out={str(out)!r})")
    deadline = time.monotonic() + DEADLINE
    while not rows(out):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    family = kernel.process.children(recursive=True)
    kernel.manager.interrupt_kernel()
    text, _ = kernel.collect(request)
    steps = summary(out)["steps"]
    assert f"RAISED KeyboardInterrupt: saved at step {steps}" in text
    assert (summary(out)["status"], summary(out)["processes"]) == ("stopped", processes)
    assert len(family) >= 2 * processes
    assert not psutil.wait_procs([each for each in family if each.is_running() and each.status() != "zombie"], 5)[1]
    resumed, _ = kernel.run(f"anyrank.train(recipe, out={str(out)!r}, resume=True, max_steps={steps + 1})")
    assert f"resumed at step {steps}" in resumed


def test_works_inside_accelerates_notebook_launcher(kernel):
    kernel.run(f"""
from accelerate import notebook_launcher
def work():
    for out in ("launched", "launched-again"):
        assert gap(anyrank.train(recipe, out=out, wandb="disabled", **EXACT), alone) < 1e-9
notebook_launcher(work, num_processes=2, use_port="{free_port()}")
""")
    assert summary(kernel.folder / "launched-again")["processes"] == 2


@pytest.mark.long
@pytest.mark.parametrize(("name", "plots", "line"), [("zoo", 2, "resumed at step 20"), ("your_own_model", 1, "same")])
def test_the_shipped_notebooks_run(name, plots, line, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    book = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    NotebookClient(book, timeout=DEADLINE, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == plots
    printed = "".join(output.get("text", "") for output in outputs)
    assert line in printed
    assert "warning" not in printed.lower()
