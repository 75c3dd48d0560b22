"""The cache is private, never serves damaged data, may be read-only, and bounds the memory of its threads."""

import errno
import io
import os
import shutil
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from files import image_folders

from anyrank.data import DataError, load_images
from anyrank.data.files import sources
from anyrank.data.files.cache import decode_once
from anyrank.data.files.manifests import BLOCK_BYTES, MANIFEST, SAMPLED_BLOCKS
from anyrank.data.formats import memory
from anyrank.data.formats.limits import BYTES_EACH, require_within


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fetched():
    return []


@pytest.fixture(params=["folder", "zip", "gztar", "download"])
def data(request, cache, fetched, tmp_path, monkeypatch):
    folder = image_folders(tmp_path / "images", parts=["train"], count=2)
    if request.param == "folder":
        return folder
    if request.param != "download":
        return shutil.make_archive(tmp_path / "set", request.param, folder)
    remote = shutil.make_archive(tmp_path / "remote", "zip", folder)

    def download(target):
        """Like torchvision, this fetches its archive only if it is not there yet."""
        if not (target / "set.zip").exists():
            fetched.append(remote)
            shutil.copyfile(remote, target / "set.zip")
        shutil.unpack_archive(target / "set.zip", target)

    monkeypatch.setitem(sources.IMAGE_SETS, "tiny", download)
    return "tiny"


def fingerprint(data):
    train = load_images(data, val_fraction=0).train
    return train.fingerprint, [image.tolist() for image, _ in map(train.__getitem__, range(len(train)))]


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def zero(file):
    """A crash leaves the size and the times of a file whose contents never reached the disk."""
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def read_only(cache, number=errno.EROFS):
    """Permissions do not bind the superuser, so every call that would write is made to fail."""

    def refusing(function, writes):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(cache)) and writes(*args, **kwargs):
                raise OSError(number, os.strerror(number))
            return function(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", refusing(io.open, lambda mode="r", *_, **__: set(mode) & set("wax+")))
        patch.setattr(os, "open", refusing(os.open, lambda flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR)))
        for name in ("mkdir", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, refusing(getattr(os, name), lambda *_, **__: True))
        yield


@pytest.mark.parametrize("damage", [os.remove, cut, zero, lambda file: os.truncate(file, 0)])
def test_a_damaged_entry_is_rebuilt(damage, data, cache):
    expected = fingerprint(data)
    for name in ("values", "index.npz", "0.png", MANIFEST):
        for file in list(cache.rglob(name)):
            damage(file)
        assert fingerprint(data) == expected


def test_an_entry_without_a_list_of_its_files_is_checked_and_not_fetched_again(data, cache, fetched):
    expected = fingerprint(data)
    for file in [*cache.glob(f"unpacked/*/{MANIFEST}"), *cache.rglob("1.png")]:
        file.unlink()
    for file in cache.glob(f"downloads/*/{MANIFEST}"):
        file.write_text("")
    assert fingerprint(data) == expected
    assert len(fetched) == (data == "tiny")


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_filled_read_only_cache_is_used(number, data, cache):
    expected = fingerprint(data)
    for file in cache.rglob("*.png"):
        file.chmod(0o444)  # This changes the file's ctime.
    with read_only(cache, number):
        assert fingerprint(data) == expected


def test_a_damaged_read_only_cache_is_refused(data, cache):
    fingerprint(data)
    cut(next(cache.rglob("values")))
    with read_only(cache), pytest.raises(DataError, match="set ANYRANK_CACHE"):
        fingerprint(data)


def test_one_changed_byte_in_a_large_entry_is_found(cache, tmp_path):
    def decode(_file):
        return np.ones((SAMPLED_BLOCKS + 1) * BLOCK_BYTES, np.uint8)

    (tmp_path / "file").write_text("x")
    decode_once([tmp_path / "file"], decode)
    with next(cache.rglob("values")).open("r+b") as stream:
        stream.seek(BLOCK_BYTES + 5)
        stream.write(b"\0")
    assert decode_once([tmp_path / "file"], decode).values.all()


def test_only_its_owner_can_read_the_cache(data, cache):
    (cache / "decoded").mkdir(0o755, parents=True)
    umask = os.umask(0)
    try:
        fingerprint(data)
    finally:
        os.umask(umask)
    modes = {path: path.stat().st_mode & 0o777 for path in cache.rglob("*")}
    assert any(path.name == "values" for path in modes)
    assert {path: oct(mode) for path, mode in modes.items() if mode & 0o077} == {}


@pytest.mark.parametrize(("share", "requests", "most"), [(0.3, 1, 3), (0.2, 2, 2), (1.5, 1, 1)])
def test_all_threads_together_keep_to_the_budget(share, requests, most, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    running = set()
    counts = []

    def decode(_file):
        for _ in range(requests):
            require_within(int(share * memory.BUDGET_BYTES / BYTES_EACH["voxels"]), "voxels")
        running.add(threading.get_ident())
        time.sleep(0.02)
        counts.append(len(running))
        running.remove(threading.get_ident())
        return np.zeros(1)

    (tmp_path / "file").write_text("x")
    assert len(decode_once([tmp_path / "file"] * 12, decode)) == 12
    assert max(counts) <= most


def test_a_passing_error_of_the_interpreter_is_not_blamed_on_the_file(tmp_path):
    errors = [SystemError("AST constructor recursion depth mismatch")]

    def decode(file):
        if errors:
            raise errors.pop()
        return np.load(file)

    np.save(tmp_path / "good.npy", np.arange(3))
    assert decode_once([tmp_path / "good.npy"], decode)[0].tolist() == [0, 1, 2]
