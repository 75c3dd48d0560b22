"""`anyrank predict` for volumes: a NIfTI mask on each scan's own grid."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from anyrank.data.files.layouts import find_input_images
from anyrank.data.files.pairing import CHANNEL_SUFFIX, join_channels
from anyrank.data.files.volume_files import VolumeLister
from anyrank.data.formats.images import stem_of
from anyrank.data.formats.mask_encoding import MaskEncoding
from anyrank.data.formats.masked_scans import ScanFiles, ScanMeasure, fit_scan, grid_of, measure_scan
from anyrank.data.formats.scans import Volume
from anyrank.inference.inputs import find_inputs, output_stems
from anyrank.inference.masks import overlay, postprocess, save_png
from anyrank.inference.request import PredictRequest
from anyrank.inference.slices import three_slices
from anyrank.inference.trained import Trained
from anyrank.models.segmentation import classes_at_size
from anyrank.trainers.checkpoint.run_folder import write_file

from .options import UVAEOptions
from .uvae_volumes import segment, windows


def predict_volumes(trained: Trained[UVAEOptions], request: PredictRequest) -> str:
    facts = trained.facts
    values = np.array(MaskEncoding.from_facts(facts).values or (0, 1))
    values = values.astype(np.min_scalar_type(values.max()))
    stems = output_stems(_find_scans(trained, request), request.out)
    endings = ["_mask.nii.gz", "_overlay.png"] if request.overlays else ["_mask.nii.gz"]
    request.require_new([Path(f"{stem}{ending}") for stem in stems.values() for ending in endings])

    for scan, stem in tqdm(stems.items(), leave=False, delay=2, disable=None, unit="scan"):
        volume, own_affine = scan.read()
        logits = segment(trained.model, fit_scan(volume, facts["spacing"], windows(trained.options, facts) or ()))
        labels = classes_at_size(logits, volume.voxels.shape[:3]).cpu().numpy()
        if request.postprocess:
            labels = postprocess(labels, request.postprocess)
        mask = Volume(values[labels], volume.affine).oriented_like(own_affine)
        _save_nifti(mask.voxels, own_affine, Path(f"{stem}_mask.nii.gz"))
        if request.overlays:
            image, planes = three_slices(np.moveaxis(volume.voxels, 3, 0), [labels], grid_of(volume).spacing.tolist())
            save_png(overlay(image[None], planes), Path(f"{stem}_overlay.png"))
    written = "mask(s) and overlay(s)" if request.overlays else "mask(s)"
    return f"Wrote {len(stems)} {written} to {request.out}"


def _find_scans(trained: Trained[UVAEOptions], request: PredictRequest) -> dict[Any, Path]:
    """Return each scan with its name. Masks that lie beside the scans are left out."""
    channels = trained.facts["shape"][0]
    lister = VolumeLister()
    names_of_paths = find_inputs(request.inputs, lambda root: find_input_images(root, lister))
    has_channel_files = trained.facts.get("channel_files")
    images = join_channels(names_of_paths) if has_channel_files else {path: path for path in names_of_paths}

    names: dict[ScanFiles, Path] = {}
    for path, image in images.items():
        name = names_of_paths[path]
        if has_channel_files:
            name = name.with_name(CHANNEL_SUFFIX.sub("", stem_of(name)))
        elif path in lister.series and lister.is_alone_in_its_folder(path):
            name = name.parent if name.parent.name else Path(path.parent.name)
        names[lister.scan_files(image, has_channels=channels > 1)] = name
    for scan, numbers in request.bad_files.survey(list(names), measure_scan, has_channels=channels > 1).items():
        problem = ScanMeasure.from_numbers(numbers).misfit(channels, trained.facts["spacing"])
        if problem:
            request.bad_files.add(scan, problem)
    return request.without_bad_files(names)


def _save_nifti(voxels: np.ndarray, affine: np.ndarray, file: Path) -> None:
    import nibabel

    library: Any = nibabel
    image = library.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units("mm")
    write_file(file, gzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
