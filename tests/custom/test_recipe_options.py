"""The parameters of a recipe's function as options."""

import functools
import math
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
import torch
import yaml
from jobs import command, largest_gap, summary, train, weights
from own_recipes import simple
from pydantic import Field
from using_runs import anyrank_, scores_in

import anyrank
from anyrank.arguments import parse_training
from anyrank.custom.factory import RecipeFactory
from anyrank.trainers import RecipeWarning
from anyrank.trainers.checkpoint.serialization import read_checkpoint

QUICK = {"epochs": 1, "batch_size": 4, "wandb": "disabled", "rehearse": False}


class Pool(Enum):
    MAX = "max"
    MEAN = "mean"


def typed(
    width: Annotated[int, Field(gt=0)] = 64,
    act: Literal["relu", "gelu"] = "relu",
    dims: Literal[2, 3] = 2,
    widths: list[int] = [8, 16],  # noqa: B006
    size: tuple[int, float] = (1, 0.5),
    norm: bool = True,
    root: Path | None = None,
    note: str = None,  # noqa: RUF013
    pool: Pool = Pool.MAX,
    share: int | float = 1,
    limit: float = math.inf,
    *,
    lora=False,
    no_bias=False,
    scales=(1.0, 2),
    layer=torch.nn.ReLU,
    lr=0.5,
):
    typed.received = locals()
    return simple()


def received(*flags, function=typed):
    options = parse_training(["--model", "own.py", *map(str, flags)])
    RecipeFactory(function).build(options)
    return typed.received, options


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        (["--width", "128"], "width", 128),
        (["--act=gelu"], "act", "gelu"),
        (["--dims", "3"], "dims", 3),
        (["--widths", "1", "-2"], "widths", [1, -2]),
        (["--widths", "1"], "widths", [1]),
        (["--widths"], "widths", []),
        (["--widths=[12, 32]"], "widths", [12, 32]),
        (["--size", "3", "4"], "size", (3, 4.0)),
        (["--no-norm"], "norm", False),
        (["--norm=False"], "norm", False),
        (["--lora"], "lora", True),
        (["--no_bias=True"], "no_bias", True),
        (["--root", "here"], "root", Path("here").absolute()),
        (["--root=None"], "root", None),
        (["--note", "007"], "note", "007"),
        (["--pool", "mean"], "pool", Pool.MEAN),
        (["--pool", "MEAN"], "pool", Pool.MEAN),
        (["--share", "2"], "share", 2),
        (["--share", "2.0"], "share", 2.0),
        (["--limit", "1e-5"], "limit", 1e-5),
        (["--scales", "0.5"], "scales", (0.5,)),
    ],
)
def test_a_flag_reaches_the_function_and_reads_back_from_a_file(flags, name, expected, tmp_path):
    defaults, _ = received()
    values, options = received(*flags)
    assert repr(values) == repr(defaults | {name: expected})
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(options.stored() | {"lr": 0.5}))
    again, options_again = received("--config", file)
    assert repr(again) == repr(values)
    assert options_again.recipe_options == options.recipe_options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--widht 3", "no option 'widht'. Did you mean --width?"),
        ("--epoch 3", "no option 'epoch'. Did you mean --epochs?"),
        ("--no-width", "no option 'no_width'"),
        ("--width wide", "--width cannot be 'wide'.*integer"),
        ("--width 0", "--width cannot be '0'.*greater than 0"),
        ("--width", "--width needs a value"),
        ("--act tanh", "--act cannot be 'tanh': choose from relu, gelu"),
        ("--size 1", "--size cannot be '1': it needs more values"),
        ("--norm=maybe", "--norm cannot be 'maybe'"),
        ("--layer tanh", "'layer' is not an option"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(anyrank.UsageError, match=message):
        received(*line.split())


def test_a_switch_overrides_the_file(tmp_path):
    (file := tmp_path / "options.yaml").write_text("lora: yes\nnorm: no\n")
    values, _ = received("--no-lora", "--config", file)
    assert (values["lora"], values["norm"]) == (False, False)


def test_a_partial_sets_defaults_and_a_required_parameter_must_be_given():
    def needs(depth: int):
        return typed(width=depth)

    values, options = received("--act", "gelu", function=functools.partial(typed, width=5))
    assert (values["width"], values["act"], options.stored()["width"]) == (5, "gelu", 5)
    assert received("--depth", 3, function=needs)[0]["width"] == 3
    with pytest.raises(anyrank.UsageError, match=r"needs 'depth'\. Say --depth"):
        received(function=needs)


def test_a_parameter_named_like_a_built_in_option_keeps_its_default(tmp_path):
    run = anyrank.train(typed, out=tmp_path, lr=0.25, max_steps=1, **QUICK)
    assert typed.received["lr"] == 0.5
    assert ["--lr 0.25 is anyrank's own option" in each for each in run.summary["warnings"]] == [True]
    options = parse_training(["--resume", "--out", str(tmp_path)])
    assert "lr" not in options.given_now


FILE = '''
from __future__ import annotations
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Optional
import torch, anyrank

if TYPE_CHECKING:
    from nowhere import Thing

with open(Path(__file__).with_name("times-run"), "a") as log:
    log.write("x")
INPUTS = torch.rand(10, 4)

def recipe(width: int = 2, act: Literal["Tanh", "ReLU"] = "Tanh", gain: Optional[float] = None, thing: Thing = None):
    """Make it.

    Args:
        width (int): Hidden units, 100%
            of them.
        act: The activation.
    """
    model = torch.nn.Sequential(torch.nn.Linear(4, width), getattr(torch.nn, act)())
    return anyrank.Recipe(model=model, train=INPUTS, loss=lambda model, x: (model(x) - (gain or 1)).square())
'''


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide.py").write_text(FILE)
    return tmp_path / "wide.py"


def test_values_are_stored_and_outlive_the_files_defaults(file):
    run = anyrank.train(file, out="run", width=3, gain=2, max_steps=1, **QUICK)
    assert Path("times-run").read_text() == "x"
    assert run.options.items() >= {"width": 3, "act": "Tanh", "gain": 2.0}.items()
    assert "thing" not in run.options
    assert "gain" in Path("run/report.html").read_text()

    file.unlink()
    loaded = anyrank.load("run")
    assert loaded.options == run.options
    file.write_text(FILE.replace('= "Tanh"', '= "ReLU"'))
    assert (loaded.model[0].out_features, type(loaded.model[1])) == (3, torch.nn.Tanh)

    with pytest.raises(anyrank.UsageError, match=r"--gain changed from 2\.0 to 3\.0"):
        anyrank.train(out="run", resume=True, gain=3)
    assert type(anyrank.train(out="run", resume=True).model[1]) is torch.nn.Tanh

    file.write_text(FILE.replace("gain", "scale"))
    with pytest.warns(RecipeWarning, match="trained with --gain 2.0"):
        _ = anyrank.load("run").model


def test_a_run_that_stores_no_value_resumes_only_with_the_default(file):
    file.write_text(FILE.replace("gain: Optional[float]", "gain"))
    anyrank.train(file, out="run", max_steps=1, **QUICK)
    assert "gain" not in read_checkpoint(next(Path("run/checkpoints").iterdir()))["run"]["options"]
    file.write_text(FILE)
    with pytest.raises(anyrank.UsageError, match=r"--gain changed from None to 3\.0"):
        anyrank.train(out="run", resume=True, gain=3)
    assert anyrank.train(out="run", resume=True).summary["status"] == "done"


def test_help_lists_the_options_and_survives_a_broken_file(file, capsys):
    def help_text():
        with pytest.raises(SystemExit):
            parse_training(["--model", str(file), "--help"])
        return " ".join(capsys.readouterr().out.split())

    assert "--width WIDTH Hidden units, 100% of them. Default: 2. --act Tanh|ReLU The activation." in help_text()
    file.write_text("1 / 0")
    assert "They cannot be listed. ZeroDivisionError" in help_text()


@pytest.mark.slow
def test_the_commands_use_the_values_on_any_number_of_processes(file, tmp_path):
    flags = ["--model", file, "--width", 3, "--act=ReLU", "--batch-size", 4, "--epochs", 2, "--precision", "fp64"]
    train(tmp_path / "one", *flags)
    train(tmp_path / "two", *flags, "--max-steps", 2, processes=2)
    train(tmp_path / "two", "--resume", processes=3)
    assert weights(tmp_path / "one")["0.weight"].shape == (3, 4)
    assert largest_gap(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-12
    assert scores_in(anyrank_("eval", tmp_path / "two"))["samples"] == 10
    assert "warning" not in anyrank_("report", tmp_path / "two")
    assert "No faults" in anyrank_("check", file, "--width", 3)
    assert "Did you mean --width?" in anyrank_("check", file, "--widht", 3, status=2)
    assert anyrank_("train", *flags, "--gain", "big", status=2, processes=2).count("--gain cannot be 'big'") == 1


SCRIPT = """
from __future__ import annotations
import enum, sys, torch, anyrank
from typing import Optional

class Size(enum.Enum):
    SMALL = 2
    LARGE = 5

def recipe(size: Size = Size.SMALL, bias: Optional[bool] = None):
    model = torch.nn.Linear(4, size.value, bias=bool(bias))
    return anyrank.Recipe(model=model, train=torch.rand(10, 4), loss=lambda model, x: model(x).square())

anyrank.train(recipe, out=sys.argv[1], size=Size.LARGE, bias=True, processes=2, epochs=1, wandb="disabled")
print("bias:", anyrank.load(sys.argv[1]).model.bias.numel())
"""


@pytest.mark.slow
def test_a_scripts_function_takes_its_options_to_other_processes(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert "bias: 5" in command(sys.executable, script, tmp_path / "run").wait().output
    assert summary(tmp_path / "run")["processes"] == 2
