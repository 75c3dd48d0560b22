"""An HTTP proxy that lets a sandbox download, and holds back whatever else it sends.

An upload gets the answer "200 OK" with an empty JSON object, so that the code goes on to its next line.
"""

import http.client
import re
import selectors
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .certificates import Trust
from .downloads import CHUNK_BYTES, read_body

READING_METHODS = ("GET", "HEAD", "OPTIONS")
# `git clone` and the Hugging Face Hub use POST to ask what there is to download.
READING_POSTS = re.compile(r"/git-upload-pack$|^/api/(models|datasets)/.+/paths-info/")
# These describe one connection, and are not passed on to the next.
HOP_HEADERS = {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "transfer-encoding", "upgrade"}
TLS_HANDSHAKE = b"\x16"
HTTP_REQUEST = re.compile(rb"[A-Z]+ /")
TOKEN = re.compile(r"(?=[\w:]*\d)[\w:]{24,}[\w-]*")  # The address of a webhook or a bot is a secret.
SECONDS_TO_SPEAK = 5  # A client of SMTP, FTP or MySQL waits for the server to speak first.
SECONDS_FOR_A_SERVER = 60


class Gateway:
    def __init__(self, scratch: Path) -> None:
        import trustme  # This is slow to import, and the processes inside do without it.

        self.held_back: list[str] = []
        self.trust = Trust(scratch)
        self.authority = trustme.CA(organization_name="anyrank check")
        self.authority.cert_pem.write_to_path(self.trust.gateway_certificate)

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        def accept_connections() -> None:
            with selectors.DefaultSelector() as selector, listener, closed:
                selector.register(listener, selectors.EVENT_READ)
                selector.register(closed, selectors.EVENT_READ)
                while all(key.fileobj is listener for key, _ in selector.select()):
                    connection, _ = listener.accept()
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()

        closer, closed = socket.socketpair()
        threading.Thread(target=accept_connections, daemon=True).start()
        with closer:
            yield

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError, http.client.HTTPException):  # Either side may hang up.
            _Request(connection, self, origin="")

    def serve_tunnel(self, connection: socket.socket, address: str) -> None:
        """The client believes that it talks to `address` now. Answer in that server's place."""
        scheme = "http"
        connection.settimeout(SECONDS_TO_SPEAK)
        with suppress(TimeoutError, ssl.SSLError):
            start = connection.recv(1, socket.MSG_PEEK)
            if not start:  # The client has only asked whether it can connect.
                return
            if start == TLS_HANDSHAKE:
                scheme = "https"
                connection, address = self._accept_tls(connection, address)
            connection.settimeout(SECONDS_FOR_A_SERVER if scheme == "https" else SECONDS_TO_SPEAK)
            with connection:
                if _Request(connection, self, origin=f"{scheme}://{address}").is_http:
                    return
        self.held_back.append(f"a connection to {address}")

    def _accept_tls(self, connection: socket.socket, address: str) -> tuple[ssl.SSLSocket, str]:
        """Also return the address with the server's name, if the client has connected to its number."""
        server = urlsplit(f"//{address}")
        names = []

        def choose_certificate(tls: Any, name: str | None, _context: Any) -> None:
            names.append(name)
            with_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.authority.issue_cert(name or server.hostname or "").configure_cert(with_certificate)
            tls.context = with_certificate

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose_certificate
        tls = context.wrap_socket(connection, server_side=True)
        return tls, f"{names[0]}:{server.port}" if names[0] else address


class _Request(BaseHTTPRequestHandler):
    """Making one reads a request from the connection, and answers it."""

    protocol_version = "HTTP/1.1"

    def __init__(self, connection: socket.socket, gateway: Gateway, origin: str) -> None:
        self.gateway = gateway
        self.origin = origin  # Inside a tunnel, a request names only its path.
        self.is_http = True
        super().__init__(connection, ("", 0), server=None)  # type: ignore[arg-type]

    def handle(self) -> None:
        start = self.rfile.peek()  # type: ignore[attr-defined]
        if self.origin and start and not HTTP_REQUEST.match(start):
            self.is_http = False
            return
        self.connection.settimeout(None)
        self.raw_requestline = self.rfile.readline()
        if not self.raw_requestline or not self.parse_request():
            return

        if self.command == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            self.gateway.serve_tunnel(self.connection, self.path)
        elif self._is_download():
            self._download()
        else:
            self._hold_back()

    def log_message(self, *args: Any) -> None:
        pass

    @property
    def url(self) -> str:
        return self.origin + self.path

    def _is_download(self) -> bool:
        has_body = int(self.headers.get("Content-Length", 0)) > 0 or "Transfer-Encoding" in self.headers
        if self.command == "POST":
            return bool(READING_POSTS.search(urlsplit(self.url).path))
        return self.command in READING_METHODS and not has_body and "Upgrade" not in self.headers

    def _hold_back(self) -> None:
        url = urlsplit(self.url)
        host = self.headers.get("Host") or url.hostname
        self.gateway.held_back.append(f"{self.command} {url.scheme}://{host}{TOKEN.sub('...', url.path)}")
        for _ in self._request_body():
            pass
        self._answer(200, "Held back by anyrank check", [("Content-Type", "application/json"), ("Content-Length", "2")])
        self.wfile.write(b"{}")

    def _request_body(self) -> Iterator[bytes]:
        if "Transfer-Encoding" not in self.headers:
            yield from self._read(int(self.headers.get("Content-Length", 0)))
            return
        size = None
        while size != 0:  # Each chunk follows a line with its size, and the last one is empty.
            size = int(self.rfile.readline().partition(b";")[0], 16)
            yield from self._read(size)
            self.rfile.readline()

    def _read(self, size: int) -> Iterator[bytes]:
        while size and (chunk := self.rfile.read(min(size, CHUNK_BYTES))):
            size -= len(chunk)
            yield chunk

    def _download(self) -> None:
        body = b"".join(self._request_body()) or None
        request = urllib.request.Request(self.url, body, dict(_passed_on(self.headers)), method=self.command)
        try:
            response = self._opener().open(request, timeout=SECONDS_FOR_A_SERVER)
        except (OSError, http.client.HTTPException) as error:
            self._answer(502, ascii(str(error))[1:-1], [("Content-Length", "0")])
            return

        with response:
            has_body = self.command != "HEAD" and response.status not in (204, 304)
            is_chunked = has_body and "Content-Length" not in response.headers
            headers = _passed_on(response.headers) + [("Transfer-Encoding", "chunked")] * is_chunked
            self._answer(response.status, response.reason, headers)
            for chunk in read_body(self.url, response) if has_body else []:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
            if is_chunked:
                self.wfile.write(b"0\r\n\r\n")

    def _opener(self) -> urllib.request.OpenerDirector:
        """This uses the user's own proxy, if there is one. It leaves redirects and errors to the client."""
        url = urlsplit(self.url)
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.UnknownHandler())
        if url.scheme == "https":
            opener.add_handler(urllib.request.HTTPSHandler(context=self.gateway.trust.context_for(url.hostname or "")))
        return opener

    def _answer(self, status: int, reason: str, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status, reason)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()


def _passed_on(headers: Any) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_HEADERS]
