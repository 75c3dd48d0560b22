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


def dicom_series(folder, voxels, affine, patient="1"):
    """The `affine` must be diagonal. DICOM's coordinates grow to the left and the back."""
    series = pydicom.uid.generate_uid()
    for number, plane in enumerate(voxels.T):
        dicom(
            folder / f"{number}.dcm",
            plane.astype(np.int16),
            SOPClassUID=pydicom.uid.CTImageStorage,
            SeriesInstanceUID=series,
            PatientID=patient[-60:],
            ImageOrientationPatient=[-1, 0, 0, 0, -1, 0],
            ImagePositionPatient=[0, 0, float(affine[2, 2] * number)],
            PixelSpacing=[float(affine[1, 1]), float(affine[0, 0])],
        )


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


def nifti(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)


def masked_scan(seed, shape=(12, 14, 10)):
    """Noise, with a bright box of class 1 beside a dark one of class 2."""
    mask = np.zeros(shape, np.uint8)
    x, y, z = np.random.RandomState(seed).randint(1, 4, 3)
    mask[x : x + 4, y : y + 6, z : z + 4] = 1
    mask[x + 4 : x + 7, y : y + 6, z : z + 4] = 2
    return volume(seed, shape) // 4 + np.array([600, 1200, 0], np.float32)[mask], mask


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


def small_scan_set(root):
    """As many samples as `small_sets` has. The scans differ in size, spacing and direction."""
    for part, count in (("train", 10), ("val", 5), ("test", 5)):
        for number in range(count):
            voxels, mask = masked_scan(number + 20 * len(part), (11 + number % 3, 14, 7 + number))
            affine = np.diag([(-1) ** number, 1 + number % 3 / 5, 2.5, 1])
            nifti(root / part / f"images/{number}.nii", voxels, affine)
            nifti(root / part / f"masks/{number}.nii", mask, affine)
    return root
