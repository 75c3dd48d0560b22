"""Telling whether the units of a Hebbian layer share the inputs, or a few of them have taken all."""

from torch import Tensor

COLLAPSED_WINNING = 0.05
COLLAPSED_TOP_SHARE = 0.8
MIN_SAMPLES_TO_JUDGE = 20
MIN_UNITS_TO_JUDGE = 4


def summarize_wins(share_of_unit: Tensor, suffix: str) -> dict[str, Tensor]:
    """Return the share of a layer's units that win at all, and the share of inputs that the top unit wins."""
    return {f"winning{suffix}": (share_of_unit > 0).double().mean(), f"top_share{suffix}": share_of_unit.max()}


def has_collapsed(num_winners: int, top_share: float, units: int, samples: int, classes: int) -> bool:
    """Few winners are fine if the data has only a few clusters, but not if they cannot even tell the classes apart."""
    if samples < MIN_SAMPLES_TO_JUDGE or units < MIN_UNITS_TO_JUDGE:
        return False
    possible_winners = min(units, samples)
    has_few_winners = num_winners <= max(1, COLLAPSED_WINNING * possible_winners)
    return has_few_winners and (top_share >= COLLAPSED_TOP_SHARE or num_winners < classes)
