"""A checked script can download, but nothing that it sends arrives. Every server here is the test's own."""

import select
import shutil
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from scripts import assert_ran_to_its_end, check, needs_namespaces, write_script

from anyrank.checks.report import format_result
from anyrank.commands.check import run_check
from anyrank.scripts.sandbox.plan import Permissions
from anyrank.scripts.sandbox.routing import PROXY_VARIABLES


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/file")
        self.send_header("ETag", self.server.tag)
        if self.path != "/stream":
            self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body)

    do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch):
    """Its address is the script's first argument."""
    monkeypatch.chdir(tmp_path)
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.body, server.tag = [], b"weights", '"1"'
        server.handle_error = lambda *args: None
        server.url = f"{request.param}://localhost:{server.server_port}"
        if request.param == "https":
            authority = trustme.CA()
            authority.cert_pem.write_to_path(tmp_path / "ca.pem")
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


CLIENTS = {
    "urllib": """
    import urllib.request
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    def send(method, url, data=None): return opener.open(urllib.request.Request(url, data, method=method)).read()
    """,
    "requests": """
    import requests
    def send(method, url, data=None): return requests.request(method, url, data=data and iter([data])).content
    """,
    "aiohttp": """
    import aiohttp, asyncio
    async def request(method, url, data):
        async with aiohttp.request(method, url, data=data) as response: return await response.read()
    def send(method, url, data=None): return asyncio.run(request(method, url, data))
    """,
    "curl": """
    def send(method, url, data=None):
        upload = ["--data-binary", "@-"] if data else []
        return subprocess.check_output(["curl", "-sSL", "-X", method, *upload, url], input=data)
    """,
}


@pytest.mark.parametrize("client", [*list(CLIENTS)[:-1], pytest.param("curl", marks=needs_namespaces)])
def test_downloads_work_and_uploads_are_held_back_and_listed(client, server, tmp_path):
    if client != "curl":
        pytest.importorskip(client)
    elif not shutil.which("curl"):
        pytest.skip("needs curl")
    text = """
    url = sys.argv[1]
    assert send("GET", url + "/moved") == send("GET", url + "/stream") == b"weights"
    train()
    send("PUT", url + "/best.pt?token=secret", bytes(3 * 2**20))
    send("POST", url + "/hooks/" + "secret12" * 3, b"done")
    send("DELETE", url + "/old.pt")
    """
    result = check(write_script(tmp_path, CLIENTS[client] + text), server.url)
    assert_ran_to_its_end(result)
    assert server.requests == ["GET /moved", "GET /file", "GET /stream"]
    url = server.url
    assert result.held_back == [f"PUT {url}/best.pt", f"POST {url}/hooks/...", f"DELETE {url}/old.pt"]
    assert f"Held back, and not sent:\n  - PUT {url}/best.pt\n" in format_result(result)


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_a_name_that_only_a_name_server_knows_is_looked_up_outside(server, tmp_path, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args: look_up("127.0.0.1", *args))
    text = """
    import _socket
    def unknown(*args): raise _socket.gaierror
    _socket.getaddrinfo = unknown
    assert send("GET", sys.argv[1]) == b"weights"
    train()
    """
    url = server.url.replace("localhost", "files.test")
    assert_ran_to_its_end(check(write_script(tmp_path, CLIENTS["urllib"] + text), url))


def test_uploads_can_be_allowed(server, tmp_path):
    script = write_script(tmp_path, CLIENTS["urllib"] + 'train(); send("PUT", sys.argv[1] + "/best.pt", b"new")')
    assert_ran_to_its_end(check(script, server.url, permissions=Permissions(uploads=True)))
    assert server.requests == ["PUT /best.pt"]


@pytest.mark.parametrize("server", ["https"], indirect=True)
@pytest.mark.parametrize(
    ("context", "is_trusted"),
    [
        ("create_default_context()", False),
        ("create_default_context(cafile='ca.pem')", True),
        ("_create_unverified_context()", True),
    ],
)
def test_a_server_is_verified_as_the_script_would(context, is_trusted, server, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    text = f"import ssl, urllib.request\nurllib.request.urlopen(sys.argv[1], context=ssl.{context})\ntrain()"
    result = check(write_script(tmp_path, text), server.url)
    assert server.requests == ["GET /"] * is_trusted
    assert ("CERTIFICATE_VERIFY_FAILED" in format_result(result)) != is_trusted


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_a_large_download_is_kept_until_the_server_has_another(server, tmp_path):
    text = CLIENTS["urllib"] + 'train(); print(set(send("GET", sys.argv[1] + "/file")))'
    outputs = []
    for value, server.tag in [(1, '"1"'), (2, '"1"'), (3, '"2"')]:
        server.body = bytes([value]) * 2**21
        outputs.append(check(write_script(tmp_path, text), server.url).output.strip())
    assert outputs == ["{1}", "{1}", "{3}"]


@pytest.mark.parametrize("server", ["http"], indirect=True)
def test_a_recipe_uploads_nothing_either(server, tmp_path, capsys):
    text = f"""
    import anyrank
    def recipe():
        send("POST", "{server.url}/started", b"now")
        return anyrank.Recipe(model=nn.Linear(4, 3), train=make_data(), loss=lambda model, batch: model(batch[0])[:, 0])
    """
    assert run_check([str(write_script(tmp_path, CLIENTS["urllib"] + text))], "") == 0
    assert f"POST {server.url}/started" in capsys.readouterr().out
    assert server.requests == []


@needs_namespaces
def test_other_protocols_and_programs_that_ignore_proxies_reach_nothing(tmp_path):
    text = """
    import socket
    port = int(sys.argv[1])
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"set best 1\\n")
        assert connection.recv(1) == b""
    program = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 1
    train()
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = check(write_script(tmp_path, text), port)
        assert select.select([server], [], [], 0)[0] == []
    assert_ran_to_its_end(result)
    assert result.held_back == [f"a connection to 127.0.0.1:{port}"]


def test_a_script_can_talk_to_a_server_of_its_own(tmp_path):
    text = """
    import socket
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(b"x")
        assert server.accept()[0].recv(1) == b"x"
    train()
    """
    result = check(write_script(tmp_path, text))
    assert_ran_to_its_end(result)
    assert result.held_back == []
