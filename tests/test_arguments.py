import importlib.metadata
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jobs import ROOT, command

from anyrank.arguments import parse_training
from anyrank.configuration import options_from_keywords
from anyrank.trainers import Options, UsageError
from anyrank.zoo import ZOO

FRESH_INTERPRETERS = True


def parse(line, *more):
    return parse_training([*line.split(), *map(str, more)])


@pytest.mark.parametrize("line", ["--config {} --lr 0.5", "--lr 0.5 --config {}"])
def test_flags_beat_the_file_which_beats_the_models_defaults(line, tmp_path):
    (file := tmp_path / "options.yaml").write_text("model: uvae\nlr: 0.1\nbatch-size: 3\nunet_only: yes\n")
    options = parse(line.format(file))
    assert (options.lr, options.batch_size, options.unet_only) == (0.5, 3, True)
    assert (options.schedule, options.seed) == ("cosine", 0)


def test_flags_may_have_underscores_as_accelerates_do():
    options = parse("--model snn --batch_size 3 --wandb_project=a_b")
    assert (options.batch_size, options.wandb_project) == (3, "a_b")


def test_flags_may_be_spelt_as_a_wandb_sweep_spells_them():
    sweep = ["--unet_only=True", "--pin_memory=False", "--size=[64, 32]"]
    sweep += ["--log_with=['wandb', 'tensorboard']", "--gradient_checkpointing=true", "--resume=False"]
    plain = "--unet-only --no-pin-memory --size 64x32 --log-with wandb tensorboard --recompute"
    assert parse("--model uvae", *sweep).model_dump() == parse(f"--model uvae {plain}").model_dump()
    assert parse("--model snn", "--widths=[4, 8]").widths == [4, 8]
    assert parse("--model uvae --clip=None").clip is None


def test_a_sweeps_none_is_no_value_for_options_of_text_too():
    options = parse("--model uvae --fold=None --init=None --out=None")
    assert (options.fold, options.init, options.out) == (None, None, None)


@pytest.mark.parametrize("model", ZOO)
def test_the_fields_defaults_are_what_users_get_on_their_own_data(model):
    options = parse(f"--model {model} --data any")
    own = {name: field for name, field in type(options).model_fields.items() if name not in Options.model_fields}
    assert {name: getattr(options, name) for name in own} == {name: field.default for name, field in own.items()}


def test_a_list_may_be_given_as_its_only_item(tmp_path):
    (file := tmp_path / "options.yaml").write_text("log_with: tensorboard")
    assert parse("--model snn --config", file).log_with == ["tensorboard"]
    assert parse("--model snn --log-with tensorboard").log_with == ["tensorboard"]
    assert options_from_keywords({"model": "own.py", "log_with": "tensorboard"}).log_with == ["tensorboard"]


def test_only_given_options_count_as_set():
    assert not {"batch_size", "drop_last"} & parse("--model own.py --width 3").model_fields_set
    assert {"batch_size", "drop_last"} <= parse("--model own.py --batch-size 32 --drop_last=False").model_fields_set


FAMILIAR = {
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 0.5,
    "num_workers": 3,
    "learning_rate": 0.25,
    "output_dir": "somewhere",
    "gradient_checkpointing": True,
}
OURS = "--model snn --accumulate 2 --clip 0.5 --workers 3 --lr 0.25 --out somewhere --recompute"


@pytest.mark.parametrize("separator", "-_")
def test_the_familiar_flags_are_aliases(separator):
    flags = [f"--{name.replace('_', separator)} {'' if value is True else value}" for name, value in FAMILIAR.items()]
    assert parse(f"--model snn {' '.join(flags)}") == parse(OURS)
    assert not parse(f"{OURS} --no-gradient-checkpointing").recompute


def test_the_aliases_work_in_files_and_as_keywords_and_override_each_other(tmp_path):
    file = tmp_path / "options.yaml"
    file.write_text(yaml.safe_dump(FAMILIAR))
    assert parse("--model snn --config", file) == options_from_keywords({"model": "snn", **FAMILIAR}) == parse(OURS)
    assert parse("--model snn --lr 0.125 --config", file).lr == 0.125
    with pytest.raises(UsageError, match="'learning_rate' and 'lr' are two names for one option"):
        options_from_keywords({"model": "snn", "lr": 1, "learning_rate": 2})


def test_output_dir_names_the_run_to_resume():
    options = parse("--resume --output_dir", ROOT / "tests/fixtures/format-1/run")
    assert (options.model, options.batch_size) == ("hebbian", 4)


def test_a_preset_is_only_a_default():
    options = parse("--model hebbian --data mnist --k 3 --preset cifar10 --epochs 2")
    assert (options.p, options.k, options.batch_size, options.hebbian_epochs) == (5, 3, 1000, 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(encoding, tmp_path):
    text = "model: uvae\r\nlr: 5e-4\r\ndata: 007\r\nseed: 010\r\nwandb_project: no\r\nclip:\r\nsize: 640x512\r\n"
    (file := tmp_path / "options.yaml").write_bytes(text.encode(encoding))
    options = parse("--config", file)
    assert (options.lr, options.data, options.seed, options.wandb_project) == (5e-4, "007", 10, "no")
    assert (options.clip, options.size) == (None, (640, 512))


@given(
    lr=st.floats(1e-12, 1e3),
    size=st.tuples(st.integers(1, 999), st.integers(1, 999)),
    project=st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1) | st.just("null"),
    transforms=st.lists(st.sampled_from(["flip", "rotate"])),
)
def test_stored_options_read_back_the_same(tmp_path_factory, lr, size, project, transforms):
    flags = [f"--lr={lr}", "--size", f"{size[0]}x{size[1]}", f"--wandb-project=x{project}", "--transforms", *transforms]
    options = parse("--model hebbian", *flags)
    (file := tmp_path_factory.mktemp("options") / "config.yaml").write_text(yaml.safe_dump(options.stored()))
    assert parse("--config", file).model_dump() == options.model_dump()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Say what to train with --model"),
        ("--model resnet", "no model 'resnet'. Choose from uvae"),
        ("--model snn --epoch 3", "no option 'epoch'. Did you mean --epochs?"),
        ("--model snn --delta 3", "no option 'delta'"),
        ("--model snn extra", "Did not expect 'extra'"),
        ("--model snn --epochs", "--epochs: expected one argument"),
        ("--model snn --batch-size 0", "--batch-size cannot be '0'"),
        ("--model snn --compile=maybe", "--compile cannot be 'maybe'"),
        ("--model snn --widths 4 x", "--widths cannot be 'x'"),
        ("--model snn --lr nan", "--lr cannot be 'nan'"),
        ("--model uvae --size big", "--size cannot be 'big'.*640x512"),
        ("--model uvae --precision half", "--precision cannot be 'half'.*'bf16'"),
        ("--model hebbian --hidden 3 --preset mnist", "--k 7 needs at least as many units"),
        ("--config missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_bad_flags_are_named(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 3", "no option 'epocs'. Did you mean --epochs?"),
        ("lr: 1\nlr: 2", "line 2: give 'lr' one plain value, once"),
        ("lr: {a: 1}", "line 1: give 'lr' one plain value"),
        ("- lr", "lines of the form"),
        ("lr: [1", "not valid YAML"),
        ("format_version: 99", "needs a newer release"),
    ],
)
def test_bad_files_are_named(text, message, tmp_path):
    (file := tmp_path / "options.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        parse("--model snn --config", file)


def test_help_shows_the_models_options_without_loading_torch():
    output = command(sys.executable, "-X", "importtime", "train.py", "--model", "snn", "--help").wait().output
    assert "--time-steps" in output
    assert "--delta" not in output
    assert " torch\n" not in output


def test_the_version_is_that_of_the_installed_package():
    output = command(sys.executable, "-m", "anyrank", "--version").wait().output
    assert output == f"anyrank {importlib.metadata.version('anyrank')}\n"
