"""How often the host waits for the GPU, and how much comes to the host. benchmarks/waits.py does the counting."""

import json
import os
import sys

import pytest
from files import small_rated_set, small_scan_set
from gpus import ONLY_SIMULATED, on_gpus
from jobs import ROOT, spawn
from toys import SMALL_DATA

pytestmark = [pytest.mark.gpu(2), ONLY_SIMULATED]

SMALL = {
    "uvae": {"size": "40x72", "width": 2},
    "snn": {"time_steps": 3},
    "hebbian": {"hidden": 12, "size": "12"},
    "barlow": {"size": "18x20x17", "width": 2, "projection": 6},
}


def count(file, model, options):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import waits

    counted = waits.count_in_anyrank(getattr(waits, model, model), batch_size=4, **options)
    if os.environ["RANK"] == "0":
        file.write_text(json.dumps(counted.results | {"model_bytes": counted.model_bytes}))


def counts_of(model, folder, **options):
    spawn(count, folder / "counts.json", model, options, processes=2, env=on_gpus(2)).wait()
    return json.loads((folder / "counts.json").read_text())


@pytest.mark.parametrize(("model", "precision"), [*((model, "fp32") for model in SMALL), ("uvae", "fp16")])
def test_a_steady_step_of_the_zoo_waits_once(model, precision, tmp_path):
    step = counts_of(model, tmp_path, data=str(SMALL_DATA[model]), precision=precision, **SMALL[model])["step"]
    assert step["waits"] == 1
    assert step["bytes_to_host"] < 1000


@pytest.mark.parametrize(
    ("write", "options"),
    [(small_scan_set, {"size": "8x8x8"}), (small_rated_set, {"size": "16", "probabilistic": True})],
)
def test_a_steady_step_on_volumes_or_several_raters_waits_once(write, options, tmp_path):
    assert counts_of("uvae", tmp_path, data=str(write(tmp_path / "data")), width=2, **options)["step"]["waits"] == 1


def test_a_transformer_crosses_to_the_host_once_for_a_save_and_never_for_a_check(tmp_path):
    pytest.importorskip("transformers")
    counts = counts_of("transformer", tmp_path)
    copies = {
        part: counts[part].get("bytes_to_host", 0) / counts["model_bytes"] for part in ("guard", "dry runs", "save")
    }
    assert counts["step"]["waits"] == 1
    assert copies["guard"] < 0.02
    assert copies["dry runs"] < 0.02
    assert 3 <= copies["save"] < 3.02  # Adam has two tensors for each weight.
