import gzip
import pickle

import numpy as np
import pytest
import torch
from files import image_folders, noise, save
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from torch.utils.data import default_collate

from anyrank.data import DataError, load_images
from anyrank.data.files.cache import decode_once
from anyrank.data.formats.idx import read_idx, write_idx
from anyrank.data.formats.images import decode_image


def everything(part):
    return default_collate([part[index] for index in range(len(part))])


def test_class_folders(tmp_path):
    root = image_folders(tmp_path / "wrapper" / "été 1", parts=["Training"], classes=["2", "10"])
    image_folders(root, parts=["valid"], classes=["10"], count=2)
    for litter in (".ipynb_checkpoints/0.png", "__MACOSX/0.png", "2/._0.png"):
        save(root / "Training" / litter, noise(0, 3, 3))
    save(root / "Training/10/odd.JPEG", noise(0, 30, 20))

    parts = load_images(tmp_path)
    assert (parts.shape, parts.classes, parts.test) == ((3, 8, 10), ["2", "10"], None)
    images, labels = everything(parts.train)
    assert labels.tolist() == [1] * 6 + [0] * 5
    assert torch.equal(images[1], torch.from_numpy(noise(101, 8, 10, 3)).permute(2, 0, 1) / 255)
    assert everything(parts.val)[1].tolist() == [1, 1]
    torch.testing.assert_close(
        list(parts.train.unseeded_batch([7, 2])), [images[[7, 2]], labels[[7, 2]]], atol=0, rtol=0
    )


def test_validation_is_a_seeded_share_of_training_and_is_not_augmented(tmp_path):
    def load(**settings):
        return load_images(tmp_path, val_fraction=0.3, transforms=["random-resized-crop"], size=(4, 4), **settings)

    image_folders(tmp_path)
    parts = load()
    assert sorted([*parts.train.rows, *parts.val.rows]) == list(range(10))
    assert parts.val.rows.tolist() == load().val.rows.tolist() != load(seed=1).val.rows.tolist()
    assert parts.train[0][0].shape == parts.val[0][0].shape == (3, 4, 4)
    assert not torch.equal(everything(parts.train)[0], everything(parts.train)[0])
    assert torch.equal(everything(parts.val)[0], everything(parts.val)[0])
    assert load_images(tmp_path, val_fraction=0).val is None


def test_deep_rotated_and_grey_as_colour_images_read_as_the_plain_one(tmp_path):
    plain = noise(0, 6, 9)
    plain[0, :2] = 0, 255
    exif = Image.Exif()
    exif[274] = 6  # "turn clockwise to view"
    save(tmp_path / "deep.png", plain.astype(np.uint16) * 16)
    save(tmp_path / "turned.png", np.rot90(plain), exif=exif)
    save(tmp_path / "colour.png", Image.fromarray(plain).convert("RGBA"))
    save(tmp_path / "array.npy", plain / 255)
    for file in tmp_path.iterdir():
        assert (decode_image(file, (6, 9), 1)[0] == plain).all(), file


def test_all_damaged_files_are_named_at_once(tmp_path):
    image_folders(tmp_path)
    (tmp_path / "train/cat/1.png").write_bytes(b"")
    (cut := tmp_path / "train/dog/3.png").write_bytes(cut.read_bytes()[:90])
    with pytest.raises(DataError, match=r"(?s)2 file.*cat/1\.png.*dog/3\.png"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"parts": ["val", "test"]}, "no train folder"),
        ({"parts": ["train", "training"]}, "could be the train part"),
        ({"classes": ["cat"]}, "one class"),
        ({"count": 0}, "no samples"),
    ],
)
def test_wrong_layouts_are_explained(layout, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load_images(image_folders(tmp_path, **layout))


def test_idx_files_plain_or_gzipped(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    header = bytes.fromhex("00000803 00000004 00000002 00000003")
    for part, suffix, pack in (("train", "", bytes), ("t10k", ".gz", gzip.compress)):
        (raw / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(header + bytes(range(24))))
        (raw / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(bytes.fromhex("00000801 00000004 00010200")))
    parts = load_images(tmp_path, val_fraction=0)
    for part in (parts.train, parts.test):
        images, labels = everything(part)
        assert torch.equal(images, torch.arange(24).view(4, 1, 2, 3) / 255)
        assert labels.tolist() == [0, 1, 2, 0]
    assert load_images(tmp_path, size=(5, 5), channels=3).train[0][0].shape == (3, 5, 5)

    write_idx(raw / "train-labels-idx1-ubyte", [0, 1])
    with pytest.raises(DataError, match="one label for each image"):
        load_images(tmp_path)
    (raw / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(DataError, match="lacks train-labels"):
        load_images(tmp_path)


@given(values=arrays(np.uint8, array_shapes(max_dims=4)), share=st.floats(0, 0.99))
def test_idx_reads_back_whole_or_not_at_all(tmp_path_factory, values, share):
    write_idx(file := tmp_path_factory.mktemp("idx") / "file", values)
    assert np.array_equal(read_idx(file), values)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ValueError, match=r"IDX|promises"):
        read_idx(file)


def test_files_are_decoded_once_until_they_or_the_settings_change(tmp_path):
    calls = []

    def decode(file, times):
        calls.append(file.name)
        return np.frombuffer(file.read_bytes() * times, np.uint8)

    files = [tmp_path / "a", tmp_path / "b"]
    for file in files:
        file.write_text(file.name * 5000)
    first = decode_once(files, decode, times=1)
    assert bytes(decode_once(files, decode, times=1)[1]) == b"b" * 5000
    assert len(calls) == 2
    assert len(decode_once(files, decode, times=2)[1]) == 10000
    files[1].write_text("c")
    assert bytes(decode_once(files, decode, times=1)[1]) == b"c"
    assert len(pickled := pickle.dumps(first)) < 1000
    assert bytes(pickle.loads(pickled)[0]) == b"a" * 5000


def test_an_unusable_cache_names_its_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "file"))
    with pytest.raises(DataError, match="set ANYRANK_CACHE"):
        load_images(image_folders(tmp_path / "data"))
