"""A package index on loopback, which serves a folder of wheels and their metadata as PyPI does."""

import hashlib
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name


def metadata(wheel: Path) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
        return archive.read(name)


def _page(folder: Path, project: str) -> bytes | None:
    links = [
        f'<a href="/files/{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" '
        f'data-core-metadata="sha256={hashlib.sha256(metadata(wheel)).hexdigest()}">{wheel.name}</a>'
        for wheel in sorted(folder.glob("*.whl"))
        if canonicalize_name(wheel.name.partition("-")[0]) == project
    ]
    sdists = folder.glob(f"{project}-*.tar.gz")
    links += [f'<a href="/files/{sdist.name}">{sdist.name}</a>' for sdist in sdists]
    return f"<!doctype html><html><body>{''.join(links)}</body></html>".encode() if links else None


@contextmanager
def serving(folder: Path):
    """Yields the index's URL, and a list of the wheels that have been downloaded."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, _, name = unquote(self.path).strip("/").partition("/")
            wheel = folder / name.removesuffix(".metadata")
            body = _page(folder, name) if kind == "simple" else None
            if kind == "files" and wheel.is_file():
                body = wheel.read_bytes() if name == wheel.name else metadata(wheel)
                downloads.extend([name] * (name == wheel.name))
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", "text/html" if kind == "simple" else "application/zip")
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/simple", downloads
        server.shutdown()
