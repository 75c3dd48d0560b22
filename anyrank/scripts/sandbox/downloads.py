"""Large downloads are kept in anyrank's cache, since whatever the code stores in its own caches is thrown away.

The server is asked each time, and a copy is used only if it gives the same ETag and length as before.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

CHUNK_BYTES = 2**20
SMALLEST_KEPT = 2**20


def read_body(url: str, response: HTTPResponse) -> Iterator[bytes]:
    """Yield the body of the response in chunks, from the cache if it is there."""
    chunks = iter(partial(response.read1, CHUNK_BYTES), b"")
    file = _cache_file(url, response)
    length = response.length
    if file is None:
        yield from chunks
    elif file.is_file() and file.stat().st_size == length:
        with file.open("rb") as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")
    else:
        with tempfile.NamedTemporaryFile(dir=file.parent) as stream:
            for chunk in chunks:
                stream.write(chunk)
                if stream.tell() == length:  # The check may end as soon as the client has the last chunk.
                    stream.flush()
                    with suppress(OSError):
                        os.link(stream.name, file)
                yield chunk


def _cache_file(url: str, response: HTTPResponse) -> Path | None:
    from anyrank.data.files.cache import cache_root

    tag = response.headers.get("ETag", "")
    is_exact = tag.startswith('"') and "no-store" not in response.headers.get("Cache-Control", "")
    if response.status != 200 or not is_exact or (response.length or 0) < SMALLEST_KEPT:
        return None

    folder = cache_root() / "check-downloads"
    with suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return None
    address = url.partition("?")[0]  # The rest is often a signature, which differs each time.
    return folder / hashlib.sha256(f"{address} {tag} {response.length}".encode()).hexdigest()
