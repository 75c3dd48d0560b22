"""`anyrank run` trains what plain Python trains."""

import functools
import re
import shlex

import pytest
from jobs import ROOT
from one_gpu_cases import CASES, ONLY_ON_GPUS, SLOW
from running_scripts import EXAMPLES, assert_same_case, assert_same_training, results_of_cases, run_in

ON_CPUS = [name for name in CASES if name not in ONLY_ON_GPUS]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One launch runs all of the quick cases, and another all of the slow ones."""

    @functools.cache
    def run(processes, is_slow):
        names = [name for name in ON_CPUS if (name in SLOW) == is_slow]
        return results_of_cases(tmp_path_factory.mktemp("cases"), names, processes=processes)

    return run


@pytest.mark.parametrize("processes", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW)) for each in ON_CPUS])
def test_a_case_gives_plain_pythons_numbers(name, processes, results):
    assert_same_case(name, results(None, name in SLOW), results(processes, name in SLOW))


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_a_whole_script_prints_and_saves_the_same(script, tmp_path):
    plain = run_in(tmp_path, script)
    for processes in (2, 3):
        assert_same_training(plain, run_in(tmp_path, script, processes=processes))


def test_the_readme_shows_two_commands_that_print_the_same(tmp_path):
    console = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (first, *shown), (second, *shown_split) = [each.splitlines() for each in console.split("$ ")[1:]]
    _, script = shlex.split(first)
    assert shlex.split(second) == ["anyrank", "run", script, "--processes", "2"]

    plain = run_in(tmp_path, ROOT / script)
    split = run_in(tmp_path, ROOT / script, processes=2)
    assert_same_training(plain, split)
    assert shown[-1] == shown_split[1] == plain.stdout.splitlines()[-1]
    assert re.search(
        r"about 9\d% of its work was split.*peak memory  process 0: .* MiB, process 1: ", split.stderr, re.S
    )


@pytest.mark.slow
def test_inductor_gives_its_own_noise_and_compiles_what_has_none(tmp_path):
    script = tmp_path / "compiled.py"
    script.write_text(
        "import os, torch\n"
        "torch.manual_seed(0)\n"
        "torch.set_default_dtype(torch.float64)\n"
        "for middle in (torch.nn.Dropout(), torch.nn.Tanh()):\n"
        "    model = torch.compile(torch.nn.Sequential(torch.nn.Linear(3, 3), middle))\n"
        "    for step in range(6):\n"
        "        model(torch.randn(8, 3)).square().sum().backward()\n"
        "    print(f'{next(model.parameters()).grad.norm():.9f}')\n"
    )
    assert run_in(tmp_path, script, processes=2).stdout == run_in(tmp_path, script).stdout
