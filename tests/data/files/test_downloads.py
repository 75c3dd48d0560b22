"""torchvision's and tonic's own downloaders, pointed at a server on this machine."""

import gzip
import hashlib
import io
import pickle
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from files import nmnist_bytes, noise
from jobs import start_training, train
from torchvision import datasets

from anyrank.data import DataError, load_events, load_images
from anyrank.data.formats.idx import write_idx


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path[1:] in server.files else 404)
            self.end_headers()

        def do_GET(self):
            server.fetched.append(self.path[1:])
            self.do_HEAD()
            self.wfile.write(server.files.get(self.path[1:], b""))

    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, server.url = {}, [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def md5(contents):
    return hashlib.md5(contents).hexdigest()


def redirect(name, attributes):
    if name == "NMNIST":
        import tonic

        source = tonic.datasets.NMNIST
    else:
        source = getattr(datasets, name)
    for attribute, value in attributes.items():
        setattr(source, attribute, value)


def serve_idx(server, scratch):
    for name, _ in datasets.MNIST.resources:
        write_idx(scratch / "idx", noise(0, 20, 6, 6) if "images" in name else noise(0, 20) % 3)
        server.files[name] = gzip.compress((scratch / "idx").read_bytes())
    return {"mirrors": [server.url], "resources": [(name, md5(body)) for name, body in server.files.items()]}


def serve_cifar(server, _scratch):
    batch = pickle.dumps({"data": noise(0, 20, 3072), "labels": [0, 1] * 10, "label_names": ["a", "b"]})
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("cifar-10-batches-py/batch")
        member.size = len(batch)
        archive.addfile(member, io.BytesIO(batch))
    server.files["cifar"], listed = packed.getvalue(), [["batch", md5(batch)]]
    meta = {"filename": "batch", "key": "label_names", "md5": md5(batch)}
    source = {"url": server.url + "cifar", "tgz_md5": md5(packed.getvalue())}
    return source | {"train_list": listed, "test_list": listed, "meta": meta}


def serve_nmnist(server, _scratch):
    pytest.importorskip("tonic")
    attributes = {}
    for part in ("train", "test"):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for number in range(20):
                archive.writestr(f"{part.title()}/{number % 2}/{number}.bin", nmnist_bytes([(number, 3, 0, 1)]))
        server.files[part] = packed.getvalue()
        attributes |= {f"{part}_url": server.url + part, f"{part}_md5": md5(packed.getvalue())}
    return attributes


@pytest.mark.parametrize(
    ("model", "name", "source", "serve"),
    [
        ("hebbian", "mnist", "MNIST", serve_idx),
        pytest.param("hebbian", "fashion-mnist", "FashionMNIST", serve_idx, marks=pytest.mark.slow),
        pytest.param("hebbian", "cifar10", "CIFAR10", serve_cifar, marks=pytest.mark.slow),
        ("snn", "nmnist", "NMNIST", serve_nmnist),
    ],
)
def test_a_named_set_is_downloaded_once_by_any_number_of_ranks(model, name, source, serve, server, tmp_path):
    hook = partial(redirect, source, serve(server, tmp_path))
    flags = ["--model", model, "--data", name, "--max-steps", 1]
    job = train(tmp_path / "first", *flags, processes=2, hook=hook)
    assert "18 train, 2 val, 20 test" in job.output
    assert job.output.count(f"Downloading {name}") == 1
    assert set(server.fetched) == set(server.files)
    fetched = list(server.fetched)
    train(tmp_path / "second", *flags, hook=hook)
    assert server.fetched == fetched


def test_a_damaged_download_is_rebuilt_and_only_a_damaged_archive_is_fetched_again(server, tmp_path, monkeypatch):
    for attribute, value in serve_idx(server, tmp_path).items():
        monkeypatch.setattr(datasets.MNIST, attribute, value)
    expected = load_images("mnist").train.fingerprint
    server.fetched.clear()
    for name in ("train-images-idx3-ubyte", "t10k-labels-idx1-ubyte.gz"):
        file = tmp_path / "cache/downloads/mnist/MNIST/raw" / name
        file.write_bytes(file.read_bytes()[:20])
    assert load_images("mnist").train.fingerprint == expected
    assert set(server.fetched) == {"t10k-labels-idx1-ubyte.gz"}


def test_a_failed_download_is_explained(server, tmp_path):
    hook = partial(redirect, "MNIST", {"mirrors": [server.url]})
    job = start_training(tmp_path / "run", "--model", "hebbian", "--data", "mnist", processes=2, hook=hook).wait(2)
    assert job.output.count("Cannot download mnist") == 1
    assert "Traceback" not in job.output


def test_a_missing_tonic_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tonic", None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="`events` extra"):
        load_events("nmnist")
