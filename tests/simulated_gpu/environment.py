"""What a process needs in its environment to get the simulated GPUs. This imports no torch."""

import os
import shutil
import subprocess
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent.parent / "build/simulated-gpu"
CARDS = 2
IS_ACTIVE = "ANYRANK_SIMULATED_GPUS" in os.environ


def why_unavailable():
    if sys.platform != "linux":
        return "they need Linux"
    if not _headers("nvidia", "driver_types.h") or not _headers("triton", "host_defines.h"):
        return "torch is no CUDA build"
    if not shutil.which("cc"):
        return "there is no C compiler"
    return None


def simulator_variables():
    return {
        "ANYRANK_SIMULATED_GPUS": str(CARDS),
        "LD_PRELOAD": _prepend(_compiled_runtime(), "LD_PRELOAD"),
        "PYTHONPATH": _prepend(HERE / "startup", "PYTHONPATH"),
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _prepend(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _headers(package, name):
    """Return the folders called "include" in which a wheel has that header."""
    spec = find_spec(package)
    files = [file for root in (spec.submodule_search_locations if spec else []) for file in Path(root).rglob(name)]
    return [parent for file in files for parent in file.parents if parent.name == "include"]


def _compiled_runtime():
    """It takes the driver's name, since torch opens that library by name."""
    source = HERE / "runtime.c"
    folders = [*_headers("nvidia", "driver_types.h"), *_headers("triton", "host_defines.h")]
    version = zlib.crc32(source.read_bytes() + (folders[0] / "driver_types.h").read_bytes())
    library = BUILD / f"{version:08x}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(str(os.getpid()))
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in folders)]
        subprocess.run(["cc", *flags, source, "-o", draft], check=True)
        draft.replace(library)
    return library
