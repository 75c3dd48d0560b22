"""The same content, as a clean file and as users bring it, gives the same tensors or a message that names the file."""

import gzip
import io
import shutil
import struct
import tarfile
import zipfile
import zlib

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from files import dicom, image_folders, mask_folders, nifti, noise, save, square, strip_dicom_header, volume
from PIL import Image
from pydicom import uid
from torch.utils.data import default_collate

from anyrank.data import DataError, load_images, load_segmentation, load_volumes
from anyrank.data.files.archives import unpack_once
from anyrank.data.formats import limits
from anyrank.data.formats.idx import write_idx
from anyrank.data.formats.images import decode_image

PLAIN = noise(0, 12, 9)
PLAIN[0, :2] = 0, 255


def tensors(parts):
    return [default_collate([part[n] for n in range(len(part))]) for part in (parts.train, parts.test) if part]


def assert_same(first, second):
    torch.testing.assert_close(tensors(first), tensors(second), atol=0, rtol=0)
    assert first.classes == second.classes


def without_the_newer_tags(path):
    dicom(path, PLAIN)
    scan = pydicom.dcmread(path)
    del scan.PhotometricInterpretation, scan.SamplesPerPixel
    scan.save_as(path)
    strip_dicom_header(path)


def turned(path, pixels):
    (exif := Image.Exif())[274] = 6
    save(path, np.rot90(pixels), exif=exif)


def with_palette(path):
    image = Image.fromarray(255 - PLAIN).convert("P")
    image.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    save(path, image)


def deep_colour_png(path):
    def chunk(kind, contents):
        return struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", zlib.crc32(kind + contents))

    lines = b"".join(b"\0" + row.tobytes() for row in (DEEP * 16).repeat(3, axis=1).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 9, 12, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b""))


def deep_colour_tiff(path, **settings):
    pytest.importorskip("tifffile").imwrite(path, np.dstack([DEEP * 16] * 3), **settings)


DEEP = PLAIN.astype(np.uint16)
IMAGES = {
    "12-bit.png": lambda path: save(path, DEEP * 16),
    "12-bit-rgb.png": deep_colour_png,
    "12-bit-rgb.tif": deep_colour_tiff,
    "12-bit-rgb-packed.tif": lambda path: deep_colour_tiff(path, compression="zlib", byteorder=">"),
    "16-bit.tif": lambda path: save(path, DEEP * 257),
    "big-endian.TIFF": lambda path: save(path, Image.frombytes("I;16B", (9, 12), (DEEP * 200).astype(">u2").tobytes())),
    "rgb.bmp": lambda path: save(path, Image.fromarray(PLAIN).convert("RGB")),
    "rgba.PNG": lambda path: save(path, Image.fromarray(PLAIN).convert("RGBA")),
    "palette.png": with_palette,
    "exif.png": lambda path: turned(path, PLAIN),
    "channels-first.npy": lambda path: save(path, np.stack([PLAIN[:, :9]] * 3)),
    "one.npz": lambda path: np.savez(path, PLAIN / 255),
    "plain.dcm": lambda path: dicom(path, PLAIN),
    "bare.dcm": lambda path: [dicom(path, PLAIN), strip_dicom_header(path)],
    "IM0002": lambda path: [dicom(path, DEEP), strip_dicom_header(path, implicit_vr=False)],
    "acr-nema": without_the_newer_tags,
    "inverted.DCM": lambda path: dicom(path, 255 - PLAIN, "MONOCHROME1"),
    "IM0001": lambda path: dicom(path, 4080 - DEEP * 16, "MONOCHROME1", PresentationLUTShape="INVERSE"),
    "1.2.840.77": lambda path: dicom(path, 600 - DEEP * 2, RescaleSlope=-3, RescaleIntercept=-1000),
    "windowed.dcm": lambda path: dicom(
        path, np.where(PLAIN == 255, 4000, DEEP + 100).astype(np.uint16), WindowCenter=228, WindowWidth=256
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name, tmp_path):
    for folder in ("clean", "odd"):
        save(tmp_path / folder / "b/other.png", noise(1, 20, 20))
        (tmp_path / folder / "a").mkdir()
    save(tmp_path / "clean/a/image.png", PLAIN)
    IMAGES[name](tmp_path / "odd/a" / name)
    assert_same(*(load_images(tmp_path / folder, size=(12, 9), val_fraction=0) for folder in ("clean", "odd")))


def test_an_animation_is_refused(tmp_path):
    Image.fromarray(PLAIN).save(tmp_path / "a.gif", save_all=True, append_images=[Image.fromarray(255 - PLAIN)])
    with pytest.raises(ValueError, match="2 pages or frames"):
        decode_image(tmp_path / "a.gif", (12, 9), 1)


def test_a_tar_of_npz_files_is_not_taken_for_a_zip(tmp_path):
    np.savez(file := tmp_path / "set.npz", images=STACK, labels=LABELS)
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(file, "set.npz")
    assert_same(load_images(file), load_images(tmp_path / "set.tar"))
    assert [each.name for each in unpack_once(tmp_path / "set.tar").iterdir()] == ["set.npz"]


def test_a_missing_dicom_codec_is_named(tmp_path):
    dicom(file := tmp_path / "a/scan.dcm", PLAIN)
    scan = pydicom.dcmread(file)
    scan.file_meta.TransferSyntaxUID, scan.PixelData = uid.JPEGLSLossless, pydicom.encaps.encapsulate([b"\xff\xd8"])
    scan.save_as(file)
    save(tmp_path / "b/other.png", PLAIN)
    with pytest.raises(DataError, match=r"scan\.dcm: cannot decode JPEG-LS Lossless.*pylibjpeg"):
        load_images(tmp_path)


def soft_edged(number):
    mask = square(number) * 255
    rim = (square(number - 1 if number else 1) == 1) & (mask == 0)
    return np.where(rim, noise(number, 16, 16) // 3, mask - square(number) * (noise(number, 16, 16) // 64) * 7)


def in_halves(root, number):
    for side, rows in (("leftMask", slice(0, 8)), ("rightMask", slice(8, 16))):
        (half := np.zeros((16, 16), bool))[rows] = square(number)[rows]
        save(root / "ManualMask" / side / f"{number}.png", half)


def rgba(colour, alpha):
    return np.dstack([colour, 0 * colour, 0 * colour, alpha]).astype(np.uint8)


def indexed(indices, palette):
    (image := Image.frombytes("P", (16, 16), indices.tobytes())).putpalette(palette)
    return image


MASKS = {
    "soft edges": lambda root, n: save(root / f"masks/{n}.png", soft_edged(n)),
    "full alpha": lambda root, n: save(root / f"masks/{n}.png", rgba(square(n) * 60, 255 + 0 * square(n))),
    "only alpha": lambda root, n: save(root / f"masks/{n}.png", rgba(0 * square(n), 255 * square(n))),
    "exif": lambda root, n: turned(root / f"Labels/{n}.PNG", square(n)),
    "halves": in_halves,
    "quantised": lambda root, n: save(root / f"masks/{n}.png", Image.fromarray(square(n) * 255).quantize(2)),
    "quantised red": lambda root, n: save(root / f"masks/{n}.png", indexed(1 - square(n), [200, 0, 0, 0, 0, 0])),
    "clear palette": lambda root, n: save(
        root / f"masks/{n}.png", indexed(1 - square(n), [0, 0, 0, 9, 9, 9]), transparency=1
    ),
}


@pytest.mark.parametrize("form", MASKS)
def test_masks(form, tmp_path):
    shutil.copytree(mask_folders(tmp_path / "clean") / "images", tmp_path / "odd/CXR_png")
    for number in range(5):
        MASKS[form](tmp_path / "odd", number)
    assert_same(*(load_segmentation(tmp_path / name, size=(16, 16), val_fraction=0) for name in ("clean", "odd")))


def test_a_turned_image_is_compared_with_its_mask_upright(tmp_path):
    turned(tmp_path / "images/a.png", PLAIN)
    save(tmp_path / "masks/a.png", PLAIN > 100)
    assert np.array_equal(load_segmentation(tmp_path, size=(12, 9), val_fraction=0).train[0][1], PLAIN > 100)
    save(tmp_path / "masks/a.png", np.rot90(PLAIN > 100))
    with pytest.raises(DataError, match=r"a\.png: it is 12x9, but .*a\.png is 9x12"):
        load_segmentation(tmp_path)


def test_parts_may_lie_inside_images_and_masks(tmp_path):
    for part, count in (("train", 5), ("test", 2)):
        mask_folders(tmp_path / "clean" / part, count)
        for kind in ("images", "masks"):
            shutil.copytree(tmp_path / "clean" / part / kind, tmp_path / "odd" / kind / part)
    assert_same(*(load_segmentation(tmp_path / name, size=(16, 16), val_fraction=0) for name in ("clean", "odd")))


def test_litter_and_the_names_of_parts(tmp_path):
    image_folders(tmp_path / "clean")
    odd = image_folders(tmp_path / "odd", parts=("Training", "TEST"))
    for name in (".DS_Store", "cat/._1.png", "cat/Thumbs.db", "__MACOSX/cat/1.png", ".ipynb_checkpoints/1.png"):
        (odd / "Training" / name).parent.mkdir(exist_ok=True, parents=True)
        (odd / "Training" / name).write_bytes(b"litter")
    assert_same(load_images(tmp_path / "clean"), load_images(odd))


def test_a_stored_list_of_classes_outlasts_an_absent_class_and_refuses_a_new_one(tmp_path):
    parts = load_images(image_folders(tmp_path, classes=["dog"]), classes=["ant", "cat", "dog"])
    assert tensors(parts)[0][1].unique().tolist() == [2]
    with pytest.raises(DataError, match="has the class 'dog', but the model knows only ant, cat"):
        load_images(tmp_path, classes=["ant", "cat"])


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_archives_with_a_wrapper_spaces_and_accents(kind, tmp_path):
    clean = image_folders(tmp_path / "in" / "données d'été", classes=("chat gris", "été"))
    archive = shutil.make_archive(tmp_path / "mon café", kind, tmp_path / "in")
    assert_same(load_images(clean), load_images(archive))
    with open(archive, "r+b") as stream:  # noqa: PTH123
        stream.truncate(2000 if kind != "tar" else 5000)
    with pytest.raises(DataError, match=r"Cannot unpack .*mon café"):
        load_images(archive)


@pytest.mark.parametrize("name", ["../../../../escaped.png", "{}/escaped.png", "a\\..\\..\\escaped.png", "link"])
def test_an_archive_writes_nothing_outside_its_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    member = tarfile.TarInfo(name.format(tmp_path))
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        archive.addfile(member, io.BytesIO())
        archive.addfile(tarfile.TarInfo("link/escaped.png"), io.BytesIO())
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name.format(tmp_path).replace("link", "../escaped.png"), b"")
    for file in ("bad.tar", "bad.zip"):
        with pytest.raises(DataError, match="outside"):
            load_images(tmp_path / file)
    assert not list(tmp_path.rglob("escaped.png"))


STACK, LABELS = noise(0, 6, 4, 4), np.arange(6) % 3
ARRAYS = {
    "dotted": lambda root: [
        write_idx(root / "train-images.idx3-ubyte", STACK),
        write_idx(root / "train-labels.idx1-ubyte", LABELS),
    ],
    "keras": lambda root: np.savez_compressed(root / "set.npz", x_train=STACK, y_train=LABELS[:, None]),
    "floats": lambda root: np.savez(root / "train.npz", images=STACK[:, None] / 255, labels=np.eye(3)[LABELS]),
    "flat": lambda root: [np.save(root / "X.npy", STACK.reshape(6, 16).astype(int)), np.save(root / "y.npy", LABELS)],
}


@pytest.mark.parametrize("form", ARRAYS)
def test_stacks_of_images(form, tmp_path):
    for name in ("clean", "odd"):
        (tmp_path / name).mkdir()
    write_idx(tmp_path / "clean/train-images-idx3-ubyte", STACK)
    write_idx(tmp_path / "clean/train-labels-idx1-ubyte", LABELS)
    ARRAYS[form](tmp_path / "odd")
    odd = next(tmp_path.glob("odd/*.npz"), tmp_path / "odd")
    assert_same(load_images(tmp_path / "clean", val_fraction=0), load_images(odd, val_fraction=0))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_arrays_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "set.npz", images=STACK, labels=np.array([Trap()] * 6))
    with pytest.raises(DataError, match=r"set\.npz:labels: .*pickles are never loaded"):
        load_images(tmp_path / "set.npz")


def test_all_faults_of_all_parts_come_in_one_message_or_are_skipped(tmp_path):
    for part in ("train", "test"):
        mask_folders(tmp_path / part)
    (tmp_path / "train/images/0.png").write_bytes(b"")
    (cut := tmp_path / "test/masks/1_mask.png").write_bytes(cut.read_bytes()[:50])
    (tmp_path / "train/masks/2_mask.png").unlink()
    save(tmp_path / "test/masks/3_mask.png", square(3, 20))
    faulty = ["train/images/0.png", "test/masks/1_mask.png", "train/images/2.png", "test/images/3.png"]
    for _ in ("decoded", "from the cache"):
        with pytest.raises(DataError, match=r"Cannot use 4 file.*--skip-bad") as error:
            load_segmentation(tmp_path)
        assert all(f"{tmp_path / name}: " in str(error.value) for name in faulty)
    parts = load_segmentation(tmp_path, size=(16, 16), val_fraction=0, skip_bad=True)
    assert set(parts.skipped) == {str(tmp_path / name) for name in faulty}
    assert np.array_equal(tensors(parts)[0][1], [square(n) for n in (1, 3, 4)])
    assert np.array_equal(tensors(parts)[1][1], [square(n) for n in (0, 2, 4)])


def test_skipping_keeps_labels_and_subjects_with_their_samples(tmp_path):
    (image_folders(tmp_path / "images") / "train/cat/1.png").write_text("text")
    assert tensors(load_images(tmp_path / "images", val_fraction=0, skip_bad=True))[0][1].tolist() == [0] * 4 + [1] * 5
    for number in range(4):
        nifti(tmp_path / f"scans/s{number}.nii", volume(number, (4, 4, 4)))
    (tmp_path / "scans/s1.nii").write_bytes(b"")
    (tmp_path / "scans/table.csv").write_text("id,age\ns0,20\ns1,21\ns2,22\ns3,23")
    parts = load_volumes(tmp_path / "scans", size=(4, 4, 4), targets=["age"], val_fraction=0, skip_bad=True)
    assert tensors(parts)[0][1].flatten().tolist() == [20, 22, 23]
    assert parts.skipped == {str(tmp_path / "scans/s1.nii"): "it is empty"}


def test_headers_that_promise_too_much_are_refused_unread(tmp_path):
    save(file := tmp_path / "huge.png", PLAIN)
    for side in (12_000, 60_000):
        header = b"IHDR" + struct.pack(">II", side, side) + file.read_bytes()[24:29]
        file.write_bytes(
            file.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.read_bytes()[33:]
        )
        with pytest.raises(ValueError, match=r"pixels.* the limit is 134,217,728"):
            decode_image(file, (8, 8), 1)

    (header := nibabel.Nifti1Header()).set_data_shape((2000, 2000, 2000))
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(8)))
    with pytest.raises(DataError, match=r"huge\.nii\.gz: it has 8,000,000,000 voxels, and the limit"):
        load_volumes(tmp_path)

    write_idx(tmp_path / "train-labels-idx1-ubyte", LABELS)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\x7f" * 12)
    with pytest.raises(DataError, match="bytes of arrays, and the limit"):
        load_images(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_would_grow_too_large_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "bytes unpacked", 1000)
    with pytest.raises(DataError, match="bytes unpacked, and the limit is 1,000"):
        load_images(shutil.make_archive(tmp_path / "set", kind, image_folders(tmp_path / "in")))
