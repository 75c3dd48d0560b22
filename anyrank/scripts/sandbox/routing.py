"""Inside a sandbox: sending connections to the gateway, which is the only way out.

Programs and native libraries learn of it as a proxy. Python's sockets go there whether their library uses proxies or
not. A connection to a server that the sandbox itself has started stays inside.
"""

import ipaddress
import os
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..patching import replace, wrap
from .certificates import CA_VARIABLES, Trust

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
SETTINGS_VARIABLE = "ANYRANK_GATEWAY"


def route_through_gateway(port: int, scratch: Path) -> None:
    for name in PROXY_VARIABLES:
        os.environ[name] = os.environ[name.upper()] = f"http://127.0.0.1:{port}"
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ""
    os.environ.update(dict.fromkeys(CA_VARIABLES, str(Trust(scratch).gateway_certificate)))
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # Hugging Face's own protocol does not download with plain GET requests.
    os.environ[SETTINGS_VARIABLE] = f"{port} {os.getpid()} {scratch}"
    route_sockets()


def route_sockets() -> None:
    """A process that is spawned, and not forked, has to call this again."""
    if SETTINGS_VARIABLE in os.environ:
        port, supervisor, scratch = os.environ[SETTINGS_VARIABLE].split(" ", 2)
        _Router(int(port), int(supervisor), Trust(Path(scratch))).install()


class _Router:
    def __init__(self, port: int, supervisor: int, trust: Trust) -> None:
        self.port = port
        self.supervisor = supervisor
        self.trust = trust

    def install(self) -> None:
        wrap(socket.socket, "connect", self._connect)
        replace(socket.socket, connect_ex=_connect_ex)
        wrap(socket, "getaddrinfo", _look_up)
        wrap(ssl.SSLContext, "load_verify_locations", self._load_certificates)
        for name in ("wrap_socket", "wrap_bio"):
            wrap(ssl.SSLContext, name, self._start_tls)

    def _connect(self, real: Any, connection: socket.socket, address: Any) -> None:
        if connection.family not in (socket.AF_INET, socket.AF_INET6):
            return real(connection, address)
        host, port = address[:2]
        gateway = ("127.0.0.1" if connection.family == socket.AF_INET else "::ffff:127.0.0.1", self.port)
        if connection.type != socket.SOCK_STREAM:  # Scripts do this to learn their own address. Nothing listens there.
            return real(connection, gateway)
        if _is_this_machine(host) and (port == self.port or self._is_own_port(port)):
            return real(connection, address)

        timeout = connection.gettimeout()
        connection.settimeout(None)
        try:
            real(connection, gateway)
            authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            os.write(connection.fileno(), f"CONNECT {authority} HTTP/1.1\r\n\r\n".encode())
            os.read(connection.fileno(), 4096)  # The gateway agrees to every tunnel, in one short message.
        finally:
            connection.settimeout(timeout)
        return None

    def _is_own_port(self, port: int) -> bool:
        for process in psutil.Process(self.supervisor).children(recursive=True):
            with suppress(psutil.Error):
                for each in process.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr[1] == port:
                        return True
        return False

    def _load_certificates(
        self, real: Any, context: ssl.SSLContext, cafile: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        real(context, cafile, *args, **kwargs)
        if cafile:
            self.trust.add(Path(os.fsdecode(cafile)))

    def _start_tls(self, real: Any, context: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
        context.load_verify_locations(self.trust.gateway_certificate)
        if context.verify_mode == ssl.CERT_NONE and kwargs.get("server_hostname"):
            self.trust.skip_verification(os.fsdecode(kwargs["server_hostname"]))
        return real(context, *args, **kwargs)


def _connect_ex(connection: socket.socket, address: Any) -> int:
    """Scripts use this to ask whether a port is free, so it does not go to the gateway, which would always answer."""
    if connection.family in (socket.AF_INET, socket.AF_INET6) and not _is_this_machine(address[0]):
        connection.connect(address)
        return 0
    return super(socket.socket, connection).connect_ex(address)


def _look_up(real: Any, host: Any, port: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """No name server can be reached from inside. So the name stays as it is, and the gateway looks it up."""
    try:
        return real(host, port, *args, **kwargs)
    except socket.gaierror:
        if not host or not isinstance(port, int):
            raise
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (os.fsdecode(host), port))]


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host in ("", "localhost", socket.gethostname())
