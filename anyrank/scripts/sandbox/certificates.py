"""The certificates with which the gateway stands between the code and an HTTPS server.

The code trusts the gateway, whose key is made for one sandbox and never leaves the command. The gateway then verifies
the real server as the code would have.
"""

import hashlib
import os
import ssl
from contextlib import suppress
from pathlib import Path

# Each of these names the file of certificates that some libraries and programs trust.
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE")


class Trust:
    """A folder in which the code notes whom it trusts, for the gateway to read."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / "trust"
        self.folder.mkdir(exist_ok=True)
        self.gateway_certificate = scratch / "gateway.pem"

    def add(self, file: Path) -> None:
        if file != self.gateway_certificate:
            certificates = file.read_bytes()
            self._file_for(certificates, ".pem").write_bytes(certificates)

    def skip_verification(self, host: str) -> None:
        self._file_for(host.encode(), ".unverified").touch()

    def context_for(self, host: str) -> ssl.SSLContext:
        """Return the settings with which the gateway connects to `host`."""
        import certifi

        context = ssl.create_default_context()
        if self._file_for(host.encode(), ".unverified").exists():
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        named_files = {os.environ[name] for name in CA_VARIABLES if name in os.environ}
        for file in [*(named_files or [certifi.where()]), *self.folder.glob("*.pem")]:
            with suppress(OSError):
                context.load_verify_locations(file)
        return context

    def _file_for(self, content: bytes, suffix: str) -> Path:
        return self.folder / (hashlib.sha256(content).hexdigest() + suffix)
