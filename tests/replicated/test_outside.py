"""Under `anyrank run`, output, files, downloads and trackers happen once, and the ranks agree on the world."""

import http.server
import re
import threading
from pathlib import Path

import pytest
from jobs import wandb_rows
from running_scripts import run_in
from scripts import write_notebook

SCRIPT = Path(__file__).with_name("outside_cases.py")
CASES = re.findall(r"@case\ndef (\w+)", SCRIPT.read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        folder = tmp_path_factory.mktemp("outside")
        url = f"http://127.0.0.1:{server.server_port}"
        plain, split = (run_in(folder, SCRIPT, url, processes=each, stdin="typed\n") for each in (None, 2))
        server.shutdown()
    return plain, split, requests


@pytest.mark.parametrize("name", CASES)
def test_a_case_prints_what_it_prints_under_python(name, outcomes):
    plain, split = (re.search(rf"== {name}\n(.+?)(?=== |\Z)", each.stdout, re.DOTALL)[1] for each in outcomes[:2])
    assert split == plain


def test_the_same_files_are_left(outcomes):
    plain, split = ({path.relative_to(each.folder) for path in each.folder.rglob("*")} for each in outcomes[:2])
    assert Path("best.pt") in plain
    assert split == plain


def test_each_download_happens_once(outcomes):
    assert outcomes[2] == ["/first", "/second", "/third"] * 2


@pytest.mark.slow
def test_an_unseeded_script_gets_a_fresh_seed_each_time(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch, numpy, random\nprint(torch.rand(1).item(), numpy.random.rand(), random.random())")
    first, second = (run_in(tmp_path, script, processes=each).stdout.split() for each in (2, 3))
    assert len(set(first + second)) == 6


@pytest.mark.slow
def test_wandb_gets_one_run_with_each_ranks_memory(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, torch, wandb\n"
        "run = wandb.init(project='test', config={'rows': 8}, mode='offline')\n"
        "model = torch.nn.Linear(2, 2)\n"
        "wandb.watch(model, log='all', log_freq=1)\n"
        "for step in range(3):\n"
        "    loss = model(torch.ones(wandb.config.rows + len(run.id), 2)).sum()\n"
        "    loss.backward()\n"
        "    wandb.log({'loss': loss})\n"
        "torch.save(model.state_dict(), os.path.join(run.dir, 'weights.pt'))\n"
        "model.load_state_dict(torch.load(os.path.join(wandb.run.dir, 'weights.pt')))\n"
        "wandb.finish()\n"
    )
    (run,) = run_in(tmp_path, script, processes=2).folder.glob("wandb/*run-*/*.wandb")
    rows = wandb_rows(run, "loss,memory/rank0_mib,memory/rank1_mib")
    assert len(rows) == 3
    assert all(row["memory/rank0_mib"] > 0 and row["memory/rank1_mib"] > 0 for row in rows)


@pytest.mark.slow
def test_a_notebook_runs_as_under_check(tmp_path):
    cells = [
        "%matplotlib inline\n!echo once >> shell.txt\nimport torch",
        "%%time\nprint(torch.nn.Linear(2, 2)(torch.ones(6, 2)).shape, open('shell.txt').read())",
    ]
    outcome = run_in(tmp_path, write_notebook(tmp_path / "train.ipynb", *cells), processes=2)
    assert outcome.stdout == "torch.Size([6, 2]) once\n\n"
    assert "split        Linear" in outcome.stderr
