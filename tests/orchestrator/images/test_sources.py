import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from xpuray.config.settings import Settings
from xpuray.errors import RequestError
from xpuray.images import sources

LOOPBACK = {"allowed_media_domains": ["127.0.0.1"]}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/stalled":
            self.server.ending.wait(30)
            return
        elsewhere = f"http://localhost:{self.server.server_port}/image"
        location = {"/moved": "/image", "/loop": "/loop", "/elsewhere": elsewhere}.get(self.path)
        self.send_response(302 if location else 404 if self.path == "/missing" else 200)
        if location:
            self.send_header("Location", location)
        if self.path == "/short":
            self.send_header("Content-Length", "50")
        self.end_headers()
        self.wfile.write(bytes(101) if self.path == "/large" else b"pixels")

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 100)
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.ending, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()


def fetch(url, **settings):
    return asyncio.run(sources.fetch(url, Settings(model="m", **settings)))


def test_by_default_nothing_is_fetched_and_no_file_is_read(host, tmp_path):
    (tmp_path / "image").write_bytes(b"pixels")
    for url, way_out in ((f"{host.url}/image", "media-domains"), ((tmp_path / "image").as_uri(), "local-media-path")):
        with pytest.raises(RequestError, match=f"--allowed-{way_out}"):
            fetch(url)
    assert host.asked == []


def test_an_allowed_host_is_asked_and_may_redirect_within_the_list(host):
    assert fetch(f"{host.url}/moved", **LOOPBACK) == b"pixels"
    assert fetch(f"{host.url}/image", allowed_media_domains=["*"]) == b"pixels"
    with pytest.raises(RequestError, match=r"does not fetch from '127\.0\.0\.1'"):
        fetch(host.url.replace("//", "//localhost@"), allowed_media_domains=["localhost"])


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/elsewhere", "does not fetch from 'localhost'"),
        ("/loop", "more than 3 times"),
        ("/missing", "status 404"),
        ("/large", "over the limit"),
        ("/short", "could not be fetched"),
        ("/stalled", "did not arrive"),
    ],
)
def test_a_fetch_that_goes_wrong_is_refused_with_its_cause(host, monkeypatch, path, words):
    if path == "/stalled":
        monkeypatch.setattr(sources, "FETCH_DEADLINE_S", 0.1)
    with pytest.raises(RequestError, match=words):
        fetch(host.url + path, **LOOPBACK)
    assert set(host.asked) <= {path}


def test_only_regular_files_within_the_folder_are_read(tmp_path):
    (folder := tmp_path / "images").mkdir()
    (folder / "a b").write_bytes(b"pixels")
    (tmp_path / "images-private").write_bytes(b"private")
    (folder / "inward").symlink_to(folder / "a b")
    (folder / "outward").symlink_to(tmp_path / "images-private")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    for name in ("a%20b", "inward"):
        assert fetch(f"{folder.as_uri()}/{name}", allowed_local_media_path=str(folder)) == b"pixels"
    for rest in ("/outward", "/../images-private", "/%2e%2e/images-private", "-private", "/loop", "/pipe", "", "/%00"):
        with pytest.raises(RequestError, match=r"not a readable file|not valid"):
            fetch(folder.as_uri() + rest, allowed_local_media_path=str(folder))


@pytest.mark.parametrize("url", ["", "cat.png", "http://", "http://[", "x" * 10_000], ids=lambda url: url[:9])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(RequestError, match="Its URL"):
        fetch(url)


def test_a_data_url_may_lack_its_padding_but_not_its_base64():
    assert sources.read_data_url("data:;base64,YQ") == sources.read_data_url("DATA:image/png;base64,YQ%3D%3D") == b"a"
    for url in ("data:,a", "data:image/png;base64,Y"):
        with pytest.raises(RequestError, match="not base64"):
            sources.read_data_url(url)
