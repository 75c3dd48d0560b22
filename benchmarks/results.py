"""Trains the rows of docs/reference/results.md, and prints each score's mean and standard deviation over the seeds.

    python benchmarks/results.py ROW --data PATH

The runs stay in --out. One that was cut short resumes, and one that is done is only read.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from baselines import snntorch_loop, with_last_fifth_held_out
from torch.utils.data import default_collate

import anyrank
from anyrank.config.validation import check_options
from anyrank.data import OCCLUSION_NOISE, load_events, occlude
from anyrank.zoo.options import UVAEOptions
from anyrank.zoo.uvae import load_data
from anyrank.zoo.uvae_scores import MaskScores

ROWS = {
    "general": "--model hebbian --twin",
    "krotov": "--model hebbian --preset quick",
    "krotov-conv": "--model hebbian --preset krotov-conv",
    "softhebb": "--model hebbian --preset softhebb",
    "softhebb-paper": "--model hebbian --preset softhebb-paper --twin",
    "snn": "--model snn",
    "nir": "--model snn --nir",
    "snn-images": "--model snn --coding rate",
    "uvae": "--model uvae",
    "occlusion": ("--model uvae --depth 1 --occlusion 0.9 --warp 0.15 --beta 1e-4 --free-nats 0 --kl-warmup 600"),
    "probabilistic": "--model uvae --probabilistic --flip both",
    "volumes": "--model uvae",
    "monai": f"--model {Path(__file__).parent.parent / 'examples/monai_unet.py'} --epochs 60",
    "barlow": "--model barlow --size 48 --target age sex",
}
# What to add to a row to get its baseline.
BASELINES = {
    "krotov": "--hebbian-epochs 0 --power 1",  # Krotov's high power suits only learned features.
    "krotov-conv": "--hebbian-epochs 0",
    "softhebb": "--hebbian-epochs 0",
    "snn-images": "--widths",
    "occlusion": "--unet-only",
    "probabilistic": "--unet-only",
}


def anyrank_(*words: object) -> str:
    return subprocess.run(
        [sys.executable, "-m", "anyrank", *map(str, words)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def mean_dice(logits: torch.Tensor, numbers: torch.Tensor, scores: MaskScores) -> float:
    return scores.dice(logits, numbers)["dice"].nanmean().item()


def whole_split(dataset: Any) -> list[torch.Tensor]:
    """Return the images, the masks and the numbers of all samples."""
    return default_collate(list(dataset.with_numbers()))


@torch.no_grad()
def of_an_import(run: anyrank.Run) -> dict[str, float]:
    """The share of the test recordings for which snnTorch's importer of NIR gives exactly the same output spikes."""
    import nir
    from snntorch.import_nir import import_from_nir

    anyrank_("export", run.folder, "--format", "nir", "--overwrite")
    run.model.load_state_dict(run.best_weights)
    test: Any = load_events(run.options["data"], time_steps=run.options["time_steps"]).test
    frames, labels = default_collate(list(test))
    imported = import_from_nir(nir.read(run.folder / "model.nir"))
    spikes = torch.stack([imported(frame)[0] for frame in frames.float().unbind(1)])
    return {
        "imported test accuracy": (spikes.sum(0).argmax(1) == labels).double().mean().item(),
        "imported with the same spikes": (spikes == run.model(frames.float())).all((0, 2)).double().mean().item(),
    }


@torch.no_grad()
def of_a_uvae(run: anyrank.Run, other: str | None) -> dict[str, float]:
    """The mean training mask's Dice, what is lost without z on occluded images, and the Dice on `other` data."""
    model = run.model
    model.load_state_dict(run.best_weights)
    options = check_options(UVAEOptions, {name: run.options[name] for name in ("model", "data", "size", "seed")})
    parts = load_data(options, {})
    scores = MaskScores(options, parts)
    _, training_masks, _ = whole_split(parts.train)
    usual_logits = training_masks.float().mean(0) - 0.5
    images, _, numbers = whole_split(parts.val)
    found = {"val dice of the mean mask": mean_dice(usual_logits.expand(len(numbers), 1, -1, -1), numbers, scores)}

    images = occlude(images, anyrank.rand(torch.arange(len(images)), OCCLUSION_NOISE), 1)
    logits, mean, log_var = model(images)
    for name, z in (("0", 0), ("its mean over the images", mean.mean(0))):
        blind = model(images, (z - mean) / (log_var / 2).exp()).logits  # This noise moves every image's z there.
        lost = mean_dice(logits, numbers, scores) - mean_dice(blind, numbers, scores)
        found[f"val dice_occluded lost with z at {name}"] = lost
    if other:
        found["other dice"] = json.loads(anyrank_("eval", run.folder, "--data", other))["dice"]
        parts = load_data(options.model_copy(update={"data": other, "val_fraction": 0}), {})
        _, _, numbers = whole_split(parts.train)
        logits = usual_logits.expand(len(numbers), 1, -1, -1)
        found["other dice of the mean mask"] = mean_dice(logits, numbers, MaskScores(options, parts))
    return found


def train_row(options: argparse.Namespace, further: list[str], seed: int) -> dict[str, float]:
    """Return the scores of the row and of its baseline."""
    data = Path(options.data)
    if options.row == "volumes":
        data = with_last_fifth_held_out(data, options.out / "last-fifth" / data.name)
    variants = {"": ""} | ({"baseline ": BASELINES[options.row]} if options.row in BASELINES else {})
    scores: dict[str, float] = {}
    for variant, words in variants.items():
        own = words.split()
        out = options.out / "_".join([options.row, data.name, *further, *own, str(seed)]).replace("--", "")
        flags = [*ROWS[options.row].split(), *further, *own, "--data", data, "--seed", seed]
        if not (out / "summary.json").exists() or json.loads((out / "summary.json").read_text())["status"] != "done":
            anyrank_("train", *flags, "--out", out, "--resume", "--wandb", "disabled")
        run = anyrank.load(out)
        found = {f"{part} {name}": value for part in ("val", "test") for name, value in run.summary[part].items()}
        if options.row in ("uvae", "occlusion"):
            found |= of_a_uvae(run, options.other)
        if options.row == "probabilistic" and not variant:
            for flag in ("--stratified", "--no-stratified"):
                found[f"test ged with {flag}"] = json.loads(anyrank_("eval", out, flag))["ged"]
        if options.row in ("snn", "nir") and options.other:
            found["other accuracy"] = json.loads(anyrank_("eval", out, "--data", options.other))["accuracy"]
        if options.row == "nir":
            found |= of_an_import(run)
        scores |= {variant + name: value for name, value in (found | {"seconds": run.summary["seconds"]}).items()}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Further options go to anyrank train.", allow_abbrev=False
    )
    parser.add_argument("row", choices=[*ROWS, "snntorch"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--other", help="For uvae, snn and nir: a second set, which is only scored.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    options, further = parser.parse_known_args()

    scores = defaultdict(list)
    for seed in options.seeds:
        found = snntorch_loop(options.data, seed) if options.row == "snntorch" else train_row(options, further, seed)
        for name, value in found.items():
            scores[name].append(value)
    for name, values in scores.items():
        print(f"{name:66} {statistics.mean(values):.4f} ± {statistics.stdev(values) if values[1:] else 0:.4f}")


if __name__ == "__main__":
    main()
