"""Small data sets on disk."""

import nibabel
import numpy as np
import pydicom
from PIL import Image


def save(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, pixels)
    else:
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **settings)


def dicom(path, pixels, photometric="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    scan.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)


def strip_dicom_header(path, implicit_vr=True):
    """Save a DICOM file again as an old scanner would: without the preamble and the file's own header."""
    scan = pydicom.Dataset(pydicom.dcmread(path))
    pydicom.dcmwrite(path, scan, implicit_vr=implicit_vr, little_endian=True)
    assert b"DICM" not in path.read_bytes()


def noise(seed, *shape):
    return np.random.RandomState(seed).randint(0, 256, shape, np.uint8)


def image_folders(root, parts=("train", "test"), classes=("cat", "dog"), count=5, shape=(8, 10, 3)):
    for part in parts:
        for label, name in enumerate(classes):
            for number in range(count):
                save(root / part / name / f"{number}.png", noise(100 * label + number, *shape))
    return root


def square(number, side=16):
    mask = np.zeros((side, side), np.uint8)
    mask[number : number + 8, 8:] = 1
    return mask


def mask_folders(root, count=5, mask=lambda number: square(number) * 255, name="masks/{}_mask.png"):
    for number in range(count):
        save(root / "images" / f"{number}.png", noise(number, 16, 16))
        save(root / name.format(number), mask(number))
    return root


def nmnist_bytes(events):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3) for x, y, t, p in events)


def event_folders(root, recordings):
    for name, events in recordings.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(nmnist_bytes(events))
    return root


def volume(seed, shape):
    return np.random.RandomState(seed).randint(0, 1000, shape).astype(np.float32)


def nifti(path, voxels):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)


def small_sets(root):
    """For each zoo model, 10 samples to train on, 5 to validate on and 5 to test on."""
    random, subjects = np.random.RandomState(0), ["subject,age,sex"]
    for part, count in (("train", 10), ("val", 5), ("test", 5)):
        for number in range(count):
            mask, label = square(random.randint(9)), number % 3
            save(root / "uvae" / part / f"images/{number}.png", random.randint(0, 160, (16, 16), np.uint8) + 90 * mask)
            save(root / "uvae" / part / f"masks/{number}.png", mask)
            save(root / "hebbian" / part / f"{label}/{number}.png", random.randint(0, 256, (16, 16), np.uint8))
            events = random.randint(0, [20, 18, 1000, 2], (900, 4)).tolist()
            event_folders(root / "snn" / part, {f"{label}/{number}.bin": events})
            subject, ramp = f"{part}{number}", np.arange(18)[:, None, None] * 20 * number
            nifti(root / "barlow" / part / f"{subject}.nii", volume(len(subjects), (18, 20, 12 + number)) + ramp)
            subjects.append(f"{subject},{20 + 3 * number},{'FM'[number % 2]}")
    (root / "barlow/participants.csv").write_text("\n".join(subjects))
    return {folder.name: folder for folder in root.iterdir()}


def small_rated_set(root):
    """As many samples as `small_sets` has, with three raters, three classes and a row of ignored pixels."""
    random = np.random.RandomState(0)
    for part, count in (("train", 10), ("val", 5), ("test", 5)):
        for number in range(count):
            top = random.randint(6)
            save(root / part / f"images/{number}.png", random.randint(0, 160, (16, 16), np.uint8) + 90 * square(top))
            for rater in (1, 2, 3):
                mask = square(top + rater - 1) * (1 + number % 2)
                mask[-1] = 255
                save(root / part / f"masks-{rater}/{number}.png", mask.astype(np.uint8))
    return root
