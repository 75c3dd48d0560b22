"""Helpers for the tests of the commands that use a trained run."""

import csv
import json

from jobs import spawn

from anyrank import cli
from anyrank.arguments import parse_training
from anyrank.commands.loading import load_trained
from anyrank.recipes import build_recipe


def anyrank_(*words, status=0, processes=1):
    return spawn(cli.main, [str(word) for word in words], processes=processes).wait(status).output


def scores_in(output):
    return json.loads(output.splitlines()[-1])


def table(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def best_model_and_recipe(out):
    options = parse_training(["--config", str(out / "config.yaml"), "--init", str(out)])
    return load_trained(options).model, build_recipe(options)
