"""`anyrank predict` for the uVAE: a mask for each image, at the image's own size."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from anyrank.data.files.layouts import find_input_images
from anyrank.data.files.pairing import CHANNEL_SUFFIX, join_channels
from anyrank.data.formats.images import fit, measure_image, read_planes
from anyrank.data.formats.mask_encoding import MaskEncoding, paint_mask
from anyrank.inference.inputs import find_images, find_inputs, output_stems
from anyrank.inference.masks import overlay, postprocess, save_png
from anyrank.inference.request import PredictRequest
from anyrank.inference.trained import Trained

from .options import UVAEOptions
from .uvae_predict_volumes import predict_volumes
from .uvae_probabilistic import disagreement, sample_logits
from .uvae_scores import restore_mask

EARLIER_OUTPUT = re.compile(r"_overlay\.png$|_disagreement\.png$")


def predict(trained: Trained[UVAEOptions], request: PredictRequest) -> str:
    options = trained.options
    if options.has_volumes:
        return predict_volumes(trained, request)
    stems = output_stems(_find_images(trained, request), request.out)
    kinds = ["mask"]
    if request.overlays:
        kinds.append("overlay")
    if options.probabilistic:
        kinds += ["disagreement", *(_sample_kind(index) for index in range(options.samples))]
    request.require_new([Path(f"{stem}_{kind}.png") for stem in stems.values() for kind in kinds])

    for source, stem in tqdm(stems.items(), leave=False, delay=2, disable=None, unit="image"):
        for kind, picture in _segment(trained, read_planes(source, trained.value_ranges), request).items():
            save_png(picture, Path(f"{stem}_{kind}.png"))
    written = "mask(s) and overlay(s)" if request.overlays else "mask(s)"
    if options.probabilistic:
        written += f", each with {options.samples} sampled masks and a map of their disagreement,"
    return f"Wrote {len(stems)} {written} to {request.out}"


def _sample_kind(index: int) -> str:
    return f"sample{index + 1:02}_mask"


def _segment(trained: Trained[UVAEOptions], planes: np.ndarray, request: PredictRequest) -> dict[str, Image.Image]:
    """Return the pictures to write for one image, by the endings of their names."""
    options = trained.options
    model: Any = trained.model
    encoding = MaskEncoding.from_facts(trained.facts)
    equalize = bool(options.equalizes(trained.facts))
    resized = fit(planes, options.image_size, trained.facts["shape"][0], equalize, options.margin)
    images = trained.as_input(resized[None] / np.float32(255))

    def to_labels(logits: Tensor) -> np.ndarray:
        labels = restore_mask(logits[0], planes.shape[1:], options).cpu().numpy()
        return postprocess(labels, request.postprocess) if request.postprocess else labels

    labels = to_labels(model(images) if options.probabilistic else model(images).logits)
    pictures = {"mask": paint_mask(labels, encoding)}
    if request.overlays:
        pictures["overlay"] = overlay(planes.astype(np.uint8), labels)
    if options.probabilistic:
        # Every image gets the same key, so its samples do not depend on which other images were named.
        keys = torch.tensor([options.seed], device=images.device)
        samples = np.stack([to_labels(logits) for logits in sample_logits(model, images, keys, options)])
        pictures |= {_sample_kind(index): paint_mask(sample, encoding) for index, sample in enumerate(samples)}
        levels = (255 * disagreement(torch.from_numpy(samples))).round().byte()
        pictures["disagreement"] = Image.fromarray(levels.numpy())
    return pictures


def _find_images(trained: Trained[UVAEOptions], request: PredictRequest) -> dict[Any, Path]:
    """Return each image with its name. Masks that lie beside the images are left out."""
    channels = trained.facts["shape"][0]

    @cache
    def list_images(root: Path) -> dict[Path, None]:
        return dict.fromkeys(file for file in find_input_images(root) if not EARLIER_OUTPUT.search(file.name))

    if not trained.facts.get("channel_files"):
        return find_images(request.inputs, request, channels, lambda file, root: file in list_images(root))

    names_of_files = find_inputs(request.inputs, list_images)
    names: dict[Any, Path] = {}
    for first_file, image in join_channels(names_of_files).items():
        name = names_of_files[first_file]
        names[image] = name.with_stem(CHANNEL_SUFFIX.sub("", name.stem))
    for image, (found, *_) in request.bad_files.survey(list(names), measure_image).items():
        if found != channels:
            request.bad_files.add(image, f"its files have {found:.0f} channel(s), not {channels}")
    return request.without_bad_files(names)
