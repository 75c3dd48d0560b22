"""Lets `processes=N` and `verify` fork their ranks from the tests' server, which saves ten seconds for each launch.

They are still real processes under anyrank's own launcher. Only their start differs: torch is imported already.
"""

import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from anyrank.launch import spawn

FORKSERVER = multiprocessing.get_context("forkserver")  # jobs.py says what it has imported.


class ForkedPopen:
    """What the launcher uses of `subprocess.Popen`."""

    def __init__(self, words, env, stdout, stderr):
        self.stdout, childs_stdout = _connect(1, is_piped=stdout is not None)
        self.stderr, childs_stderr = _connect(2, is_piped=stderr is not None)
        self._process = FORKSERVER.Process(target=_run, args=(words[1:], env, Path.cwd(), childs_stdout, childs_stderr))
        with childs_stdout, childs_stderr:
            self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


FORKING_SUBPROCESS = SimpleNamespace(Popen=ForkedPopen, PIPE=subprocess.PIPE)


def is_forking():
    return spawn.subprocess is FORKING_SUBPROCESS


def run_anyrank(words):
    """`python -m anyrank WORDS`, in a process that the server has forked. Its ranks come from the same server."""
    multiprocessing.forkserver._forkserver.ensure_running = lambda: None
    spawn.subprocess = FORKING_SUBPROCESS
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = ["anyrank", *words]
    runpy.run_module("anyrank", run_name="__main__", alter_sys=True)


def _connect(descriptor, *, is_piped):
    if not is_piped:
        return None, Connection(os.dup(descriptor))
    reader, writer = os.pipe()
    return os.fdopen(reader, "rb"), Connection(writer)


def _run(words, env, cwd, stdout, stderr):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    flag, target, *arguments = [word for word in words if word != "-P"]
    sys.argv = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})
