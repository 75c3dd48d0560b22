"""Whatever is not training attaches to the loop through one list of hooks."""

import json

from jobs import start_training, summary, train
from toys import TOY, rank, toy

from anyrank import job
from anyrank.trainers.errors import Pause
from anyrank.trainers.hooks import Hook


class PauseAtRankOnesWish(Hook):
    """Only rank 1 wants to pause, after the third step."""

    def __init__(self):
        self.steps = 0
        self.wishes = 0
        self.samples = []

    def before_step(self, trainer, batch):
        if self.wishes:
            trainer.warn("diagnosis", "Rank 1 has had enough.")
            raise Pause
        self.steps += 1

    def votes(self):
        return {"/wish": float(rank() == 1 and self.steps == 3)}

    def count_votes(self, totals):
        self.wishes = totals["/wish"]

    def after_step(self, trainer, totals, samples):
        self.samples.append(samples)

    def summary(self):
        return {"samples_seen": self.samples}


def with_one_more_hook():
    toy()()
    make_hooks = job.make_hooks
    job.make_hooks = lambda *arguments: [*make_hooks(*arguments), PauseAtRankOnesWish()]


def test_a_hook_can_vote_pause_warn_and_add_to_the_summary(tmp_path):
    train(tmp_path, *TOY, processes=2, hook=with_one_more_hook)
    result = summary(tmp_path)
    assert (result["status"], result["steps"], result["samples_seen"]) == ("paused", 3, [4, 4, 4])
    assert result["findings"] == [{"id": "diagnosis", "message": "Rank 1 has had enough."}]
    assert (tmp_path / "checkpoints/step-000000003.safetensors").exists()


def with_no_hooks():
    toy()()
    job.make_hooks = lambda *_: []
    run = job.Trainer.run

    def run_and_print(trainer):
        outcome = run(trainer)
        print(json.dumps({"val": outcome.val, "test": trainer.progress.test}))
        return outcome

    job.Trainer.run = run_and_print


def test_the_loop_trains_to_the_same_scores_without_any_hook(tmp_path):
    train(tmp_path / "with", *TOY, "--epochs", 2, hook=toy())
    output = start_training(tmp_path / "without", *TOY, "--epochs", 2, hook=with_no_hooks).wait().output
    assert json.loads(output) == {name: summary(tmp_path / "with")[name] for name in ("val", "test")}
    assert not list((tmp_path / "without").rglob("*.safetensors"))
