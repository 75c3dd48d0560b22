"""A checked script changes none of the user's files, stays offline, and leaves no process behind."""

import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from jobs import ANYRANK, CPU_ONLY, command
from scripts import assert_ran_to_its_end, check, needs_namespaces, write_notebook, write_script

from anyrank.checks.report import format_result
from anyrank.commands.check import run_check
from anyrank.launch.launchers import is_alive
from anyrank.scripts.sandbox import linux, sandbox
from anyrank.scripts.sandbox.plan import Permissions, Protection
from anyrank.trainers import UsageError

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
    "native code": """
    import ctypes, torchvision
    from PIL import Image
    train()
    libc = ctypes.CDLL(None)
    assert libc.truncate(b"best.pt", 1) == libc.unlink(b"log.txt") == libc.rename(b"data/a.txt", b"data/b.txt") == 0
    assert Path("best.pt").read_text() == "o" and os.listdir("data") == ["b.txt"]
    torchvision.io.write_png(torch.zeros(3, 2, 2, dtype=torch.uint8), "data/b.txt")
    assert Image.open("data/b.txt").size == (2, 2)
    """,
    "the caches": """
    torch.save(train().state_dict(), Path(torch.hub.get_dir()).parent / "a.txt")
    assert "bias" in torch.load(Path(os.environ["TORCH_HOME"], "a.txt"), map_location="cpu")
    """,
    "a folder that the script finds from its own place": """
    train()
    file = Path(__file__).parent / "data/a.txt"
    file.write_text("new")
    assert Path("data/a.txt").read_text() == "new"
    """,
    "a large file": """
    train()
    np.memmap("large.bin", np.uint8, "r+").fill(1)
    assert np.fromfile("large.bin", np.uint8).all()
    """,
    "other programs": """
    os.system("rm -r data; mkdir out")
    subprocess.run(["rm", "best.pt"], check=True)
    os.popen("echo new > log.txt").close()
    rows, columns = os.popen("stty size").read().split()
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "nothing"], check=True)
    assert not os.path.exists("data") and not os.path.exists("best.pt") and Path("log.txt").read_text() == "new\\n"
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
    (tmp_path / "large.bin").write_bytes(bytes(2**21))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "data"))
    (tmp_path / "link").symlink_to("best.pt")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.fixture
def only_landlock(monkeypatch):
    """As in a container that forbids user namespaces."""
    try:
        version = linux.call("landlock_create_ruleset", None, 0, 1)
    except (OSError, AttributeError):
        version = 0
    if version < 3:
        pytest.skip("needs the Landlock of Linux 6.2")
    monkeypatch.setattr("anyrank.scripts.sandbox.namespaces.map_ids", refuse)


def refuse(*args):
    raise OSError(errno.EPERM, "Operation not permitted")


def check_without_change(project, text, home=None):
    script = write_script(project, f"\n    HOME = {home or f'Path({str(project)!r})'}" + text)
    before = contents(project)
    result = check(script)
    assert contents(project) == before
    return result


@needs_namespaces
@pytest.mark.parametrize("case", CHANGES)
def test_the_users_files_stay_as_they_were(case, project):
    assert_ran_to_its_end(check_without_change(project, CHANGES[case]))


@needs_namespaces
def test_files_outside_the_working_folder_stay_too(project, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    text = """
    shutil.rmtree(HOME / "data")
    torch.save(train(), HOME / "best.pt")
    os.replace(HOME / "log.txt", "log.txt")
    assert not (HOME / "data").exists() and Path("log.txt").read_text() == "old"
    """
    assert_ran_to_its_end(check_without_change(project, text))
    assert not any(Path.cwd().iterdir())


@pytest.mark.parametrize("case", [case for case in CHANGES if case != "other programs"])
def test_without_namespaces_the_script_works_in_a_copy_of_its_folder(case, project, only_landlock):
    assert_ran_to_its_end(check_without_change(project, CHANGES[case], home="Path.cwd()"))


def test_without_namespaces_any_other_write_fails_and_commands_are_skipped(project, only_landlock):
    text = """
    os.system("rm best.pt")
    assert os.path.exists("best.pt")
    torch.save(train(), HOME / "best.pt")
    """
    result = check_without_change(project, text)
    assert result.status == 2
    assert "--allow-writes" in format_result(result)
    assert "These commands, which were skipped: `rm best.pt`." in result.not_exercised


def test_without_namespaces_two_ranks_train_and_save_where_an_argument_says(project, only_landlock):
    text = """
    rank = join()
    model = train(DDP(nn.Linear(4, 3).cuda()))
    if rank == 0: torch.save(model.state_dict(), sys.argv[1].removeprefix("--out="))
    """
    result = check(write_script(project, text), f"--out={project}/best.pt")
    assert_ran_to_its_end(result)
    assert "Saving, to a scratch folder: best.pt." in result.exercised
    assert (project / "best.pt").read_text() == "old"


def test_where_nothing_can_protect_the_files_the_check_runs_only_if_asked_to(project, monkeypatch):
    start = sandbox._start
    monkeypatch.setattr(
        sandbox, "_start", lambda plan, *args: (start if plan.protection is Protection.NONE else refuse)(plan, *args)
    )
    script = write_script(project, 'train()\nPath("best.pt").write_text("new")')
    with pytest.raises(UsageError, match=r"has not run.*--allow-writes"):
        check(script)
    assert (project / "best.pt").read_text() == "old"
    assert_ran_to_its_end(check(script, permissions=Permissions(writes=True)))
    assert (project / "best.pt").read_text() == "new"


@needs_namespaces
@pytest.mark.slow
def test_a_folder_with_a_disk_mounted_inside_it_and_a_scratch_folder_on_an_overlay(project, tmp_path_factory):
    """A container has both. The kernel takes neither the one as a lower folder, nor the other as an upper one."""
    text = """
    torch.save(train(), "best.pt")
    np.memmap("large.bin", np.uint8, "r+").fill(1)
    Path("data/new.txt").write_text(Path("data/c.txt").read_text())
    """
    write_script(project, text)
    layers = tmp_path_factory.mktemp("layers")
    steps = [
        f"(cd {layers} && mkdir a b c tmp && mount -t overlay -o userxattr,lowerdir=a,upperdir=b,workdir=c x tmp)",
        "mount -t tmpfs x data && echo old > data/c.txt",
        f"TMPDIR={layers}/tmp {sys.executable} -m anyrank check script.py",
        'test "$(ls data)" = c.txt',
    ]
    before = contents(project)
    command("unshare", "-Urm", "sh", "-c", " && ".join(steps), cwd=project).wait()
    assert contents(project) == before


@needs_namespaces
@pytest.mark.skipif(os.geteuid() != 0, reason="needs to make files of another user")
def test_a_folder_of_another_user_can_be_written_to_as_well(project, tmp_path_factory, monkeypatch):
    """Only root can take other users into a namespace. Anyone else has to copy their folders by hand."""

    def map_only_own_ids(pid):
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{pid}/{name}").write_text("0 0 1")

    monkeypatch.setattr("anyrank.scripts.sandbox.namespaces.map_ids", map_only_own_ids)
    for path in (project / "data", project / "data/a.txt"):
        os.chown(path, 0, 1234)
    text = """
    torch.save(train(), "data/a.txt")
    Path("data/new.txt").write_text("new")
    """
    assert_ran_to_its_end(check_without_change(project, text))


@needs_namespaces
def test_a_script_cannot_signal_the_users_other_processes(project):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            assert_ran_to_its_end(check(write_script(project, f"os.system('kill {bystander.pid}')\ntrain()")))
            assert bystander.poll() is None
        finally:
            bystander.kill()


@needs_namespaces
def test_the_report_names_the_files_and_the_commands(project):
    result = check(write_script(project, CHANGES["other programs"]))
    assert "Saving, to a scratch folder: out/model.pt." in result.exercised
    assert any(
        "without the pretend GPUs: `rm -r data; mkdir out`, `rm best.pt`" in each for each in result.not_exercised
    )
    assert any("skipped" in each and "pip install" in each for each in result.not_exercised)


@needs_namespaces
def test_a_notebooks_shell_lines_run_without_harm(project):
    cells = ["name = 'data'\n!rm -r {name}", "%%bash\necho new > log.txt", "lines = !cat log.txt"]
    last = "assert lines == ['new'] and not os.path.exists('data')\ntrain()"
    notebook = write_notebook(project / "train.ipynb", write_script(project, "").read_text(), *cells, last)
    before = contents(project)
    assert_ran_to_its_end(check(notebook))
    assert contents(project) == before


RECIPE = """
import anyrank
def recipe():
    {}
    return anyrank.Recipe(model=nn.Linear(4, 3), train=make_data(), loss=lambda model, batch: model(batch[0])[:, 0])
"""


def test_a_recipe_changes_no_file_either(project, capsys):
    write_script(project, RECIPE.format('torch.save([1], "best.pt"); assert torch.load("best.pt") == [1]'))
    before = contents(project)
    assert run_check(["script.py", "--format", "json"], "") == 0
    assert json.loads(capsys.readouterr().out)["findings"] == []
    assert contents(project) == before


@pytest.mark.parametrize("line", ["sys.exit(0)", "os._exit(0)", "time.sleep(600)"])
def test_a_recipe_that_exits_or_hangs_has_not_been_checked(line, project):
    write_script(project, RECIPE.format(line))
    with pytest.raises(UsageError, match="incomplete"):
        run_check(["script.py", "--timeout", "2" if "sleep" in line else "100"], "")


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


@pytest.mark.parametrize("allows_writes", [False, True])
@pytest.mark.parametrize("ending", ["raise OSError", "time.sleep(600)"])
def test_no_process_is_left(ending, allows_writes, project, monkeypatch):
    check(write_script(project, "train()"))  # The first check starts the server, which would use up the time below.
    before = set(psutil.Process().children(recursive=True))
    seen = set()
    exit_codes = sandbox.Sandbox.exit_codes

    def note_processes(self):
        seen.update(set(psutil.Process().children(recursive=True)) - before)
        return exit_codes(self)

    monkeypatch.setattr(sandbox.Sandbox, "exit_codes", note_processes)
    script = write_script(project, STARTS_PROCESSES + ending)
    result = check(script, timeout=3, permissions=Permissions(writes=allows_writes))
    assert result.output.count("process") == 2
    assert len(seen) >= 3
    assert result.status == 2
    assert not list(filter(is_alive, seen))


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
