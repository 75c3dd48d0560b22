"""A checked script changes none of the user's files, stays offline, and leaves no process behind."""

import os
import select
import signal
import socket

import psutil
import pytest
from jobs import ANYRANK, CPU_ONLY, command
from scripts import assert_ran_to_its_end, check, write_script

from anyrank.trainers.distributed.launch import is_alive

# Each script changes the user's files in some way, and asserts that it sees its own changes.
CHANGES = {
    "saving over best.pt": """
    torch.save(train().state_dict(), "best.pt")
    assert torch.load("best.pt", map_location="cpu", mmap=True)["bias"].shape == (3,)
    torch.save([1], HOME / "best.pt")
    assert torch.load(Path("data/../best.pt")) == [1]
    """,
    "appending and updating": """
    train()
    with open("log.txt", "a") as log: log.write("new")
    assert Path("log.txt").read_text() == "oldnew"
    with open("data/a.txt", "r+") as file: file.write("N")
    assert Path("data/a.txt").read_text() == "Nld"
    os.truncate("best.pt", 1)
    os.chmod("data/b.txt", 0o400)
    Path("data/b.txt").touch()
    assert os.path.getsize("best.pt") == 1
    """,
    "deleting": """
    train()
    os.remove("data/a.txt")
    assert os.listdir("data") == ["b.txt"] and not Path("data/a.txt").exists()
    shutil.rmtree("data")
    assert not os.path.exists("data/b.txt")
    os.makedirs("data/new")
    assert [path.name for path in Path("data").glob("*")] == ["new"]
    os.rmdir("data/new")
    folder = os.open(".", os.O_RDONLY)
    os.unlink("log.txt", dir_fd=folder)
    assert "log.txt" not in os.listdir()
    """,
    "moving and copying": """
    import glob, tempfile
    train()
    os.rename("data", "old data")
    assert sorted(glob.glob("*data/*")) == ["old data/a.txt", "old data/b.txt"]
    shutil.copytree("old data", "data")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file: file.write("new")
    os.replace(file.name, "best.pt")
    with tempfile.NamedTemporaryFile(dir="data"): pass
    shutil.move("best.pt", "data")
    assert sorted(os.listdir("data")) == ["a.txt", "b.txt", "best.pt"] and Path("data/best.pt").read_text() == "new"
    """,
    "writing through links": """
    train()
    Path("link").write_text("new")
    assert Path("best.pt").read_text() == Path("link").read_text() == "new"
    os.symlink(HOME / "data", "shortcut")
    Path("shortcut/a.txt").write_text("new")
    assert Path("data/a.txt").read_text() == "new" and sorted(os.listdir("shortcut")) == ["a.txt", "b.txt"]
    os.link("log.txt", "hard")
    Path("hard").write_text("new")
    os.remove("shortcut")
    assert Path("data/b.txt").exists()
    """,
    "working in a new folder": """
    train()
    os.makedirs("outputs/today")
    os.chdir("outputs/today")
    assert Path("../../data/a.txt").read_text() == "old"
    Path("../../log.txt").write_text("new")
    assert (HOME / "log.txt").read_text() == "new"
    """,
    "libraries": """
    import gzip, logging, sqlite3, tarfile
    from PIL import Image
    from safetensors.torch import load_file, save_file
    model = train()
    save_file(model.state_dict(), "best.pt")
    assert load_file("best.pt").keys() == {"weight", "bias"}
    torch.jit.script(model).save("best.pt")
    np.save("data/array", np.ones(3))
    np.ones(3).tofile("data/a.txt")
    Image.new("L", (2, 2)).save("picture.png")
    logging.FileHandler("log.txt", "w").close()
    gzip.open("data/b.txt", "wb").close()
    with tarfile.open("data.tar", "w") as archive: archive.add("data")
    sqlite3.connect("runs.db").execute("create table runs (name)")
    assert {"picture.png", "data.tar", "runs.db"} <= set(os.listdir())
    """,
    "a write that cannot be redirected": """
    import io
    train()
    try:
        io.FileIO("best.pt", "w")
    except PermissionError as error:
        assert "anyrank check" in str(error)
    """,
    "other programs": """
    os.system("rm -r data; mkdir out")
    subprocess.run(["rm", "best.pt"], check=True)
    os.popen("echo new > log.txt").close()
    rows, columns = os.popen("stty size").read().split()
    assert int(subprocess.check_output(["nproc"])) >= 1
    subprocess.run("nproc > log.txt", shell=True)
    torch.save(train(), "out/model.pt")
    """,
    "a forked child": """
    child = mp.get_context("fork").Process(target=lambda: Path("best.pt").write_text("new"))
    child.start()
    child.join()
    assert Path("best.pt").read_text() == "new"
    train()
    """,
    "importing a neighbour": """
    import neighbour
    train()
    """,
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for name in ("best.pt", "log.txt", "data/a.txt", "data/b.txt"):
        (tmp_path / name).write_text("old")
    (tmp_path / "neighbour.py").write_text("x = 1")
    (tmp_path / "link").symlink_to("best.pt")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("case", CHANGES)
def test_the_users_files_stay_as_they_were(case, project):
    script = write_script(project, f"\n    HOME = Path({str(project)!r})" + CHANGES[case])
    before = contents(project)
    result = check(script)
    assert contents(project) == before
    assert_ran_to_its_end(result)


def test_the_report_names_the_files_and_the_commands_that_were_kept_from_the_user(project):
    result = check(write_script(project, CHANGES["other programs"]))
    assert "Saving, to a scratch folder: out/model.pt." in result.exercised
    assert any("`rm -r data; mkdir out`, `rm best.pt`" in line for line in result.not_exercised)


@pytest.mark.slow
def test_a_spawned_rank_cannot_save_over_best_pt_either(project):
    text = """
    def run(rank): torch.save(train().state_dict(), "best.pt")
    if __name__ == "__main__": mp.spawn(run)
    """
    assert_ran_to_its_end(check(write_script(project, text)))
    assert (project / "best.pt").read_text() == "old"


def test_wandb_stays_offline_even_if_the_script_asks_otherwise(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    text = """
    import wandb
    wandb.login()
    run = wandb.init(project="test", mode="online", dir=".")
    assert run.offline
    train()
    run.log({"loss": 1})
    """
    script = write_script(project, text)
    before = contents(project)
    with socket.create_server(("127.0.0.1", 0)) as server:  # If wandb did go online, it would come here.
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        assert_ran_to_its_end(check(script))
        connections, _, _ = select.select([server], [], [], 0)
    assert not connections
    assert contents(project) == before


STARTS_PROCESSES = """
def linger():
    os.setsid()
    print("process", os.getpid(), flush=True)
    time.sleep(600)
print("process", os.getpid(), flush=True)
mp.get_context("fork").Process(target=linger).start()
time.sleep(0.3)
"""


@pytest.mark.parametrize("ending", ["raise OSError", "time.sleep(600)"])
def test_no_process_is_left(ending, project):
    check(write_script(project, "train()"))  # The first check starts the server, which would use up the time below.
    result = check(write_script(project, STARTS_PROCESSES + ending), timeout=2)
    ids = [int(line.split()[1]) for line in result.output.splitlines()]
    assert len(ids) == 2
    assert result.status == 2
    assert not [pid for pid in ids if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_stopping_the_command_leaves_no_process(number, project, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("tmp")
    script = write_script(project, STARTS_PROCESSES + "time.sleep(600)")
    job = command(*ANYRANK, "check", script, env=CPU_ONLY | {"TMPDIR": str(temporary)})
    job.until(lambda: any(file.read_text().count("process") == 2 for file in temporary.glob("*/*/records/output-*")))
    assert len(job.family()) >= 3

    os.kill(job.processes[0].pid, number)
    job.wait(-number if number == signal.SIGKILL else 128 + number)
    job.until(lambda: not job.family(), seconds=10)
    if number != signal.SIGKILL:
        assert not list(temporary.glob("anyrank-*"))
