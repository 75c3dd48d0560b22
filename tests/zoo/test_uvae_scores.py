"""What a uvae run reports: scores against the masks at their own size, with no credit for empty against empty."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from files import mask_folders, noise, save, square
from jobs import summary, train
from PIL import Image
from using_runs import anyrank_, scores_in, table

from anyrank.config.validation import check_options
from anyrank.recipes import build_recipe
from anyrank.trainers import UsageError
from anyrank.zoo.options import UVAEOptions
from anyrank.zoo.uvae import load_data
from anyrank.zoo.uvae_scores import MaskScores, summarize_scores


def options_for(data, **given):
    return check_options(UVAEOptions, {"model": "uvae", "data": str(data), **given})


def scores_of(predict, data, **given):
    """Return the scores of a net whose logits are `predict(masks at the net's size)`."""
    options = options_for(data, val_fraction=0, **given)
    parts = load_data(options, {})
    _, masks, numbers = torch.utils.data.default_collate(list(parts.train.with_numbers()))
    terms = MaskScores(options, parts).terms(predict(masks), numbers)
    means = {name: values.double().mean(0) for name, values in terms.items()}
    return {name: value.item() for name, value in summarize_scores(None, means).items()}


def as_one_logit(masks):
    return 2.0 * masks[:, None] - 1


def specks(root, big_class=False):
    for number in range(60 if big_class else 6):
        mask = np.zeros((512, 512) if number < 6 else (8, 8), np.uint8)
        if big_class:
            mask[-len(mask) // 2 :] = 2
        if number < 6:
            mask[20 * number, 8] = 1
        save(root / f"images/{number}.png", 90 * mask + number)
        save(root / f"masks/{number}.png", mask)
    return root


def test_finding_nothing_scores_0_where_most_masks_are_empty(tmp_path):
    mask_folders(tmp_path, count=10, mask=lambda number: square(2) * (number == 0))
    scores = scores_of(lambda masks: as_one_logit(0 * masks), tmp_path, size=16)
    assert scores == {"dice": 0, "iou": 0, "empty_correct": 1}
    assert scores_of(as_one_logit, tmp_path, size=16) == {"dice": 1, "iou": 1, "empty_correct": 1}
    assert scores_of(lambda masks: as_one_logit(0 * masks + 1), tmp_path, size=16)["empty_correct"] == 0


def test_objects_that_shrinking_erased_still_count_as_missed(tmp_path):
    assert scores_of(as_one_logit, specks(tmp_path), size=32)["dice"] == 0


def test_classes_that_a_mask_lacks_earn_nothing(tmp_path):
    mask_folders(tmp_path, mask=lambda number: square(number) * np.uint8(1 + number))
    scores = scores_of(lambda masks: F.one_hot(0 * masks.long(), 6).movedim(-1, 1).float(), tmp_path, size=16)
    assert scores == {"dice": 0, "iou": 0, "miou": pytest.approx(0.75 / 6)}


def test_the_mean_iou_equals_torchmetrics(tmp_path):
    functional = pytest.importorskip("torchmetrics.functional.classification")
    masks = np.stack([noise(number, 16, 16) % 5 for number in range(3)])
    masks[:, 0] = 255
    mask_folders(tmp_path, count=3, mask=masks.__getitem__)
    logits = torch.randn(3, 6, 16, 16, generator=torch.Generator().manual_seed(0))
    logits[:, 5] = -9  # The last class occurs nowhere.
    expected = functional.multiclass_jaccard_index(logits, torch.from_numpy(masks).long(), 6, ignore_index=255)
    assert scores_of(lambda _: logits, tmp_path, size=16, classes=6, ignore_index=255)["miou"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("flags", [{}, {"probabilistic": True}])
def test_a_default_size_that_erases_objects_is_refused(flags, tmp_path):
    with pytest.raises(UsageError, match=r"erases 6 of the 6 objects.*--size 512 keeps them"):
        build_recipe(options_for(specks(tmp_path), **flags))
    with pytest.warns(UserWarning, match="erases 6 of the 6 objects"):
        build_recipe(options_for(tmp_path, size=128, **flags))


def test_a_rare_class_may_not_be_erased_either(tmp_path):
    with pytest.raises(UsageError, match="6 of the 6 objects of the class '1'"):
        build_recipe(options_for(specks(tmp_path, big_class=True)))


@pytest.mark.parametrize(("size", "mask", "is_corrected"), [(16, 1, False), (8, 1, True), (16, 0, True)])
def test_a_stored_run_is_told_only_if_its_scores_change(size, mask, is_corrected, tmp_path):
    mask_folders(tmp_path, mask=lambda number: square(number) * (number > 0 or mask))
    assert bool(load_data(options_for(tmp_path, size=size), {}).corrections) == is_corrected


@pytest.mark.slow
def test_every_command_gives_monais_scores_of_the_predicted_files_on_any_number_of_processes(tmp_path):
    metrics = pytest.importorskip("monai.metrics")
    data = tmp_path / "data"
    for split in ("train", "val", "test"):
        for number in range(7):
            mask = np.zeros((40 + 3 * number, 61), np.uint8)
            mask[number : number + 21, 5:24] = number % 3 > 0
            mask[11:34, 30 + number : 55] = 2 * (number % 2)
            save(data / f"{split}/images/{number}.png", noise(number + len(split), *mask.shape) // 4 + 90 * mask)
            save(data / f"{split}/masks/{number}.png", mask)
    flags = "--model uvae --size 24 --margin 1 --depth 1 --unet-only --epochs 25 --batch-size 4 --occlusion 0"
    run = tmp_path / "run"
    train(run, *flags.split(), "--no-equalize", "--precision", "fp64", "--data", data, processes=2)

    for split, processes in (("val", 1), ("test", 3)):
        anyrank_("predict", run, data / split / "images", "--out", tmp_path / split)
        dice = metrics.DiceMetric(include_background=False)
        iou = metrics.MeanIoU(include_background=False)
        for number in range(7):
            files = tmp_path / f"{split}/{number}_mask.png", data / f"{split}/masks/{number}.png"
            pair = [F.one_hot(torch.tensor(np.array(Image.open(file))).long(), 3).movedim(2, 0)[None] for file in files]
            dice(*pair)
            iou(*pair)
        cases = tmp_path / f"{split}.csv"
        evaluated = scores_in(anyrank_("eval", run, "--part", split, "--cases", cases, processes=processes))
        assert 0.2 < dice.aggregate().item() < 1  # The masks are neither empty nor perfect.
        for scores in (summary(run)[split], evaluated):
            assert scores["dice"] == pytest.approx(dice.aggregate().item(), abs=1e-6)
            assert scores["iou"] == pytest.approx(iou.aggregate().item(), abs=1e-6)
        each = [float(row["dice"] or "nan") for row in table(cases)]
        assert each == pytest.approx(dice.get_buffer().nanmean(1).tolist(), abs=1e-6, nan_ok=True)
