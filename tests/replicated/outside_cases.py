"""What scripts do besides training. Each case prints lines that plain Python prints too, and leaves the same files.

    python outside_cases.py URL

If the ranks disagreed on anything in `same`, the job would end.
"""

import csv
import datetime
import json
import logging
import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import timeit
import urllib.request
import uuid
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

CASES = []
model = nn.Linear(2, 2)


def case(function):
    CASES.append(function)


def same(*values):
    """Make a split call whose shape follows from the values."""
    model(torch.ones(4 + hash(repr(values)) % 499, 2))


@case
def sees_one_process():
    print(__name__, Path(sys.argv[0]).name, Path(sys.path[0]).name, torch.distributed.is_initialized())
    print([name for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR") if name in os.environ])


@case
def clock_and_ids():
    same(time.time(), time.perf_counter(), datetime.datetime.now(), os.getpid(), uuid.uuid4(), time.strftime("%c"))
    started = time.monotonic()
    while time.monotonic() < started + 0.2:
        model(torch.ones(4, 2)).sum().backward()
    print(type(datetime.datetime.now()), type(pickle.loads(pickle.dumps(datetime.datetime.today()))))


@case
def fresh_seeds():
    same(torch.rand(1).item(), np.random.rand(), random.random(), list({"a", "b", "c", "d", "e", "f"}))
    first, second = (np.random.default_rng().random() for _ in range(2))
    same(first, random.Random().random(), np.random.RandomState().rand(), random.SystemRandom().random())
    random.seed()
    np.random.seed()
    torch.seed()
    same(torch.Generator().seed(), random.random())
    print(first != second)


@case
def folders():
    folder = Path("runs", datetime.datetime.now().strftime("%f"))
    if not folder.exists():
        os.makedirs(folder)
    try:
        folder.mkdir()
    except FileExistsError as error:
        print(error.errno)
    folder.rename("runs/named")
    print(os.listdir("runs"))


@case
def text_files():
    for number in range(30):
        with open("log.csv", "a", newline="") as file:
            csv.writer(file).writerow([number])
        same(Path("log.csv").read_text())
        open("last.json", "w").write(json.dumps(number))
        same(Path("last.json").stat().st_size, Path("last.json").read_text())
    with Path("last.json").open("r+") as file:
        file.write(str(int(file.read()) + 1))
    logging.basicConfig(filename="train.log", level=logging.INFO)
    logging.info("once")
    same(Path("train.log").read_text())
    print(Path("last.json").read_text(), len(Path("log.csv").read_text().split()), Path("train.log").read_text())


@case
def checkpoints():
    for number in range(10):
        torch.save({"x": torch.full([9999], number)}, "draft.pt")
        Path("draft.pt").replace("best.pt")
        save_file(torch.load("best.pt"), "best.safetensors")
        np.savez_compressed("best.npz", x=load_file("best.safetensors")["x"])
        same(np.load("best.npz")["x"].sum())
    with Path("open.pt").open("wb") as file:
        torch.save(np.load("best.npz")["x"].sum().item(), file)
    print(torch.load("open.pt"))


@case
def temporary_files_and_archives():
    with tempfile.TemporaryDirectory() as folder:
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write("text")
        shutil.move(file.name, "kept.txt")
        with zipfile.ZipFile(f"{folder}/a.zip", "w") as archive:
            archive.write("kept.txt")
        with tarfile.open(f"{folder}/a.tar", "w") as archive:
            archive.add("kept.txt")
        zipfile.ZipFile(f"{folder}/a.zip").extractall("from_zip")
        tarfile.open(f"{folder}/a.tar").extractall("from_tar", filter="data")
    print(Path("from_zip/kept.txt").read_text(), Path("from_tar/kept.txt").read_text(), Path(folder).exists())


@case
def a_thread_that_saves():
    for number in range(5):
        thread = threading.Thread(target=lambda: time.sleep(0.02) or Path("thread.txt").open("a").write("x"))
        thread.start()
        thread.join()
        same(number, Path("thread.txt").read_text())
    print(Path("thread.txt").read_text())


@case
def programs():
    os.system("echo system >> programs.txt")
    subprocess.check_call("echo call >> programs.txt", shell=True)
    same(subprocess.check_output("echo $$", shell=True), os.popen("echo $$").read())
    with subprocess.Popen("echo popen >> programs.txt; echo $$; echo b", shell=True, stdout=subprocess.PIPE) as child:
        same(list(child.stdout), child.wait())
    print(Path("programs.txt").read_text().split(), child.returncode, input())


def write_and_read(number):
    with open("pool.txt", "a") as file:
        file.write("x")
    Path(f"part-{number}.txt").write_text(str(number))
    return Path(f"part-{number}.txt").read_text()


@case
def pools_and_locks():
    import joblib
    from filelock import FileLock

    with multiprocessing.Pool(2) as pool:
        print([Path(f"part-{each}.txt").read_text() for each in pool.imap(write_and_read, range(3))])
    print(joblib.Parallel(1)(joblib.delayed(write_and_read)(each) for each in range(2)))
    for number in range(9):
        with FileLock("scores.lock"):
            joblib.dump(np.full(9999, number), "scores.joblib")
        same(joblib.load("scores.joblib").sum(), timeit.default_timer())
    print(Path("pool.txt").read_text())


@case
def databases():
    import h5py

    with h5py.File("data.h5", "w") as file:
        file.create_dataset("x", (3,), "f4")[1:] = [1, 2]
        file["x"].attrs["name"] = "x"
        print(np.array(file["x"]), file["x"].shape, list(file))
    with h5py.File("data.h5") as file:
        print(file["x"][:], dict(file["x"].attrs))
    database = sqlite3.connect("scores.db")
    database.execute("create table scores (value)")
    database.execute("insert into scores values (?)", (1,))
    database.commit()
    print(database.execute("select * from scores").fetchall())


@case
def downloads():
    if not Path("first.txt").exists():
        urllib.request.urlretrieve(f"{sys.argv[1]}/first", "first.txt")
    torch.hub.download_url_to_file(f"{sys.argv[1]}/second", "second.txt", progress=False)
    with urllib.request.urlopen(f"{sys.argv[1]}/third") as response:
        print(response.read(), Path("first.txt").read_text(), Path("second.txt").read_text())


class Noting(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        os.system(f"echo {index} {get_worker_info() is not None} >> loaded.txt")
        if index == 11:
            raise ValueError("a bad sample")
        return torch.ones(2)


@case
def each_sample_is_loaded_once():
    for workers in (0, 1):
        try:
            for batch in DataLoader(Noting(), 4, num_workers=workers):
                model(batch)
        except ValueError as error:
            print("a bad sample" in str(error))
    print(Path("loaded.txt").read_text())


@case
def printing_in_forward():
    class Talking(nn.Linear):
        def forward(self, x):
            print("forward", len(x))
            logging.info("rows %d", len(x))
            return super().forward(x)

    class Logging(nn.Linear):
        def forward(self, x):
            logging.info("logged rows %d", len(x))
            return super().forward(x)

    for layer in (Talking(2, 2), Logging(2, 2)):
        layer(torch.ones(8, 2))
    print(Path("train.log").read_text())


@case
def tensorboard():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter() as writer:
        writer.add_scalar("loss", 1, 0)
    same(writer.log_dir)
    print(len(os.listdir(writer.log_dir)))
    shutil.rmtree(writer.log_dir)


for function in CASES:
    print(f"== {function.__name__}")
    function()
