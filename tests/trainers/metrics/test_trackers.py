"""--log-with: TensorBoard's events, Accelerate's other trackers, and what happens when one fails."""

import os
import signal
import threading

import pytest
import yaml
from accelerate import tracking
from jobs import rows, start_training, summary, train
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import TOY, during_step, small, toy

from anyrank.trainers import Options, UsageError
from anyrank.trainers.metrics import trackers
from anyrank.trainers.metrics.trackers import Trackers, require_trackers

TENSORBOARD = [*TOY, "--epochs", 2, "--log-with", "tensorboard"]
SUMMARY = {"status": "done"}


def events(out):
    return EventAccumulator(str(out / "tensorboard")).Reload()


def assert_events_equal_rows(out):
    logged = events(out)
    columns = {name for row in rows(out) for name, value in row.items() if isinstance(value, int | float)} - {"step"}
    assert set(logged.Tags()["scalars"]) == columns
    for column in columns:
        expected = [(row["step"], pytest.approx(row[column])) for row in rows(out) if row.get(column) is not None]
        assert [(event.step, event.value) for event in logged.Scalars(column)] == expected


def test_tensorboard_holds_the_rows_of_metrics_jsonl_through_a_pause(tmp_path):
    # The pause logs a row at step 3, which the resumed run drops.
    job = train(tmp_path, *TENSORBOARD, "--log-every", 2, "--max-steps", 3, hook=toy())
    assert f"trackers tensorboard, in {tmp_path / 'tensorboard'}" in job.output
    assert [event.step for event in events(tmp_path).Scalars("train/loss")] == [2, 3]
    train(tmp_path, "--resume", hook=toy())
    assert [row["step"] for row in rows(tmp_path)] == [2, 4, 5, 6, 8, 10]
    assert_events_equal_rows(tmp_path)

    (file,) = tmp_path.glob("tensorboard/*/hparams.yml")
    options = yaml.safe_load(file.read_text())
    assert (options["batch_size"], options["log_with"]) == (4, "tensorboard")


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_steps_that_a_killed_job_logged_after_its_checkpoint_appear_once(tmp_path):
    start_training(tmp_path, *TENSORBOARD, "--checkpoint-every", 4, hook=during_step(8, kill_self)).wait(-9)
    assert events(tmp_path).Scalars("train/loss")[-1].step == 7
    train(tmp_path, "--resume", processes=2, hook=toy())
    assert len(rows(tmp_path)) == 10
    assert_events_equal_rows(tmp_path)


@pytest.mark.slow
def test_tensorboard_can_join_a_resumed_run_and_gets_its_pictures_which_wandb_does_not(tmp_path):
    train(tmp_path, *small("uvae"), "--epochs", 1, "--max-steps", 2, "--log-with", "none", "--wandb", "offline")
    assert not (tmp_path / "wandb").exists()
    train(tmp_path, "--resume", "--log-with", "wandb", "tensorboard", "--wandb", "offline")
    assert_events_equal_rows(tmp_path)
    (tag,) = events(tmp_path).Tags()["images"]
    assert [image.step for image in events(tmp_path).Images(tag)] == [3]
    (wandb_run,) = tmp_path.glob("wandb/offline-run-*")
    assert not list(wandb_run.rglob("*.png"))


@pytest.mark.slow
def test_an_unknown_tracker_ends_all_ranks_with_status_2_before_training(tmp_path):
    job = start_training(tmp_path, *TOY, "--log-with", "tensorbored", processes=2, hook=toy()).wait(2)
    assert job.output.count("There is no tracker 'tensorbored'") == 1
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.slow
def test_a_file_in_the_place_of_tensorboards_folder_does_not_stop_training(tmp_path):
    (tmp_path / "tensorboard").touch()
    job = train(tmp_path, *TENSORBOARD, hook=toy())
    assert job.output.count("tensorboard failed, and the run goes on without it") == 1
    assert summary(tmp_path)["status"] == "done"


def test_the_names_of_trackers_are_checked(monkeypatch):
    assert require_trackers([]) == require_trackers(["none"]) == []
    assert require_trackers(["tensorboard", "wandb", "tensorboard"]) == ["tensorboard", "wandb"]
    monkeypatch.setattr(trackers, "get_available_trackers", list)
    for names, message in (
        (["tensorboard"], r"pip install 'anyrank\[tensorboard\]'"),
        (["mlflow"], "pip install mlflow"),
        (["tensorbored"], "There is no tracker 'tensorbored'.*tensorboard"),
        (["none", "wandb"], "give it alone"),
    ):
        with pytest.raises(UsageError, match=message):
            require_trackers(names)


@pytest.fixture
def register(monkeypatch):
    """Registers a tracker with Accelerate. Returns the list of its calls."""

    def register(name, fault=lambda _method: None):
        calls = []

        class Recording(tracking.GeneralTracker):
            requires_logging_directory = False

            def __init__(self, _project):
                pass

        def recorder(method):
            def record(_self, *args, **kwargs):
                fault(method)
                calls.append((method, *args, *kwargs.values()))

            return record

        for method in ("start", "store_init_configuration", "log", "log_images", "finish"):
            setattr(Recording, method, recorder(method))
        monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, name, Recording)
        return calls

    return register


@pytest.mark.parametrize("broken", ["start", "store_init_configuration", "log", "finish"])
def test_a_tracker_gets_numbers_and_plain_options_even_if_another_fails(broken, register, tmp_path):
    def fail(method):
        if method == broken:
            raise OSError("out of order")

    register("bad", fail)
    calls = register("good")
    warnings = []
    both = Trackers(Options(model="toy", log_with=["bad", "good"], wandb_images=True), warnings.append)
    both.start(tmp_path, "id")
    for step in (5, 10):
        both.log({"step": step, "phase": "train", "train/loss": 0.5, "samples_per_s": None})
    both.log_images({"samples": Image.new("RGB", (2, 2))}, 10)
    both.finish(SUMMARY, timeout=5)

    assert warnings == ["bad failed, and the run goes on without it: out of order"]
    _, (_, options), *rest = calls
    assert options["log_with"] == "bad good"
    assert all(isinstance(value, int | float | str) for value in options.values())
    assert rest == [("log", {"train/loss": 0.5}, 5), ("log", {"train/loss": 0.5}, 10), ("finish",)]


def test_a_tracker_that_hangs_does_not_hold_up_a_job_that_is_stopped(register, tmp_path):
    release = threading.Event()
    register("stuck", lambda method: method == "finish" and release.wait(30))
    warnings = []
    stuck = Trackers(Options(model="toy", log_with=["stuck"]), warnings.append)
    stuck.start(tmp_path, "id")
    stuck.finish({"status": "stopped"}, timeout=0.05)
    release.set()
    assert warnings == ["stuck did not finish in time."]
