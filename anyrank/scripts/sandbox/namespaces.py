"""Namespaces, in which a process has its own mounts, its own list of processes, and a network that leads nowhere."""

import os
import socket
import struct
from pathlib import Path

from . import linux

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def unshare(*, keeps_network: bool) -> None:
    """Move this process into new namespaces. Its next child is the first process of the new list."""
    flags = linux.CLONE_NEWUSER | linux.CLONE_NEWNS | linux.CLONE_NEWPID
    linux.call("unshare", flags if keeps_network else flags | linux.CLONE_NEWNET)
    if not keeps_network:
        import fcntl  # Windows has no such module.

        with socket.socket() as any_socket:  # The ranks talk through the loopback interface, which starts out down.
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def map_ids(pid: int) -> None:
    """Let the user stay who they are in the new namespace of `pid`. This is called from outside of it.

    Root can take all users and groups along, and anyone else only their own.
    """
    process = Path(f"/proc/{pid}")
    (process / "setgroups").write_text("deny")
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        try:
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            (process / name).write_text(f"{own_id} {own_id} 1\n")
