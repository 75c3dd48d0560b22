"""A linear probe, which measures how much a linear map can predict from frozen features."""

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = [10 ** (power / 2) for power in range(-6, 5)]  # Each is multiplied by the number of features.


def linear_probe(features: Tensor, values: Tensor, unseen: Tensor, classes: int = 0) -> Tensor:
    """Predict for `unseen` features by ridge regression, on `values` or, with `classes`, on their one-hot codes.

    The penalty is the one with the least leave-one-out error on the training samples.
    """
    features = features.double()
    mean = features.mean(0)
    std = (features.var(0, correction=0) + 1e-12).sqrt()
    features = (features - mean) / std
    unseen = (unseen.double() - mean) / std

    targets = F.one_hot(values.long(), classes) if classes else values[:, None]
    targets = targets.double()
    target_mean = targets.mean(0)
    centered = targets - target_mean

    # One singular value decomposition, features = U diag(s) Vh, solves the regression for every penalty.
    u, s, vh = torch.linalg.svd(features, full_matrices=False)
    projected = u.T @ centered

    def leave_one_out_error(penalty: float) -> float:
        """Use the closed form: without sample i, its residual grows by the factor 1 / (1 - leverage_i)."""
        shrinkage = s.square() / (s.square() + penalty)
        residuals = centered - (u * shrinkage) @ projected
        leverage = u.square() @ shrinkage + 1 / len(features)
        return (residuals / (1 - leverage)[:, None]).square().mean().item()

    candidates = [penalty * features.shape[1] for penalty in PENALTIES]
    best_penalty = min(candidates, key=leave_one_out_error)
    gains = s / (s.square() + best_penalty)
    weights = (vh.T * gains) @ projected
    predicted = unseen @ weights + target_mean
    return predicted.argmax(1) if classes else predicted[:, 0]
