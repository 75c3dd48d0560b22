"""Networks and losses. They know nothing of ranks or devices, and they take their random noise as an argument."""

from .barlow import TwinNet, barlow_terms, cross_correlation, spread, y_aware_loss
from .errors import ModelError
from .hebbian import HebbianBlock, HebbianNet, HebbianStack
from .layerwise import Layerwise
from .mask_mixture import MaskMixture
from .over_time import run_over_time
from .probabilistic_unet import ProbabilisticUNet
from .probe import linear_probe
from .rules import HebbianRule, KrotovRule, OjaRule, SoftHebbRule
from .segmentation import dice, generalized_energy_distance, predicted_classes, segmentation_loss
from .sliding_window import sliding_window
from .snn import SpikingCNN
from .uvae import UVAE, kl_divergence

__all__ = [
    "UVAE",
    "HebbianBlock",
    "HebbianNet",
    "HebbianRule",
    "HebbianStack",
    "KrotovRule",
    "Layerwise",
    "MaskMixture",
    "ModelError",
    "OjaRule",
    "ProbabilisticUNet",
    "SoftHebbRule",
    "SpikingCNN",
    "TwinNet",
    "barlow_terms",
    "cross_correlation",
    "dice",
    "generalized_energy_distance",
    "kl_divergence",
    "linear_probe",
    "predicted_classes",
    "run_over_time",
    "segmentation_loss",
    "sliding_window",
    "spread",
    "y_aware_loss",
]
