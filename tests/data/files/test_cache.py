"""A cache that is damaged, read-only, or left by an earlier release."""

import errno
import io
import os
import shutil
from contextlib import contextmanager

import pytest
from files import image_folders

from anyrank.data import DataError, load_images
from anyrank.data.files import sources
from anyrank.data.files.cache import MANIFEST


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
    return load_images(data, val_fraction=0).train.fingerprint


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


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


@pytest.mark.parametrize("damage", [os.remove, cut, lambda file: os.truncate(file, 0)])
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

    for file in list(cache.rglob(MANIFEST)):
        file.write_text("")
    with read_only(cache, number):
        assert fingerprint(data) == expected


def test_a_damaged_read_only_cache_is_refused(data, cache):
    fingerprint(data)
    cut(next(cache.rglob("values")))
    with read_only(cache), pytest.raises(DataError, match="set ANYRANK_CACHE"):
        fingerprint(data)
