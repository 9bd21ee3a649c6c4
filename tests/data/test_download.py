import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bestrq_jax.cli import main
from bestrq_jax.data.catalogue import CATALOGUE, Archive, Download
from bestrq_jax.data.downloading import download
from bestrq_jax.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        server.starts.append(start)
        if self.path not in server.files:
            return self.send_error(404)
        body = server.files[self.path][start:]
        if not body:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.drops.pop(0)] if server.drops else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.drops, server.has_ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"

        def publish(name, content):
            server.files[f"/{name}"] = content
            archive = Archive(f"{server.url}/{name}", hashlib.md5(content).hexdigest(), "corpus")
            monkeypatch.setitem(CATALOGUE, name, Download((archive,), "", "{out}/corpus"))

        server.publish = publish
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def tar(name, link=None, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        member = tarfile.TarInfo(name)
        if link:
            member.type, member.linkname = tarfile.SYMTYPE, link
        else:
            member.size = 5
        archive.addfile(member, io.BytesIO(b"sound"))
    return buffer.getvalue()


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, b"sound")
    return buffer.getvalue()


def files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_parts_unpack_side_by_side_and_are_fetched_once(server, tmp_path, capsys):
    server.publish("a.tar.gz", tar("corpus/a/1.wav", mode="w:gz"))
    server.publish("b.zip", zipped("corpus/b/1.wav"))
    for name in ("a.tar.gz", "b.zip", "a.tar.gz"):
        main(["download", name, "--out", str(tmp_path)])
    assert files(tmp_path) == {"corpus/a/1.wav": b"sound", "corpus/b/1.wav": b"sound"}
    assert len(server.starts) == 2
    assert f"{tmp_path}/corpus" in capsys.readouterr().out


@pytest.mark.parametrize(("has_ranges", "last_start"), [(True, 3000), (False, 0)])
def test_a_broken_transfer_carries_on(server, tmp_path, has_ranges, last_start):
    server.publish("a.tar", tar("corpus/1.wav"))
    server.drops, server.has_ranges = [1000, 2000, 0], has_ranges
    with pytest.raises(UserError, match="again to carry on"):
        download("a.tar", tmp_path)
    download("a.tar", tmp_path)
    assert server.starts[-1] == last_start
    assert files(tmp_path) == {"corpus/1.wav": b"sound"}


def test_a_wrong_checksum_unpacks_nothing(server, tmp_path):
    server.files["/train-clean-5.tar.gz"] = tar("LibriSpeech/train-clean-5/1.flac")
    with pytest.raises(UserError, match="not the published 5df7d4e7"):
        download("mini-librispeech", tmp_path, mirror=server.url)
    assert files(tmp_path) == {}


@pytest.mark.parametrize("kind", ["parent", "absolute", "link", "zip"])
def test_an_archive_cannot_write_outside_the_folder(server, tmp_path, kind):
    name, content = {
        "parent": ("a.tar", tar("../../../escaped")),
        "absolute": ("a.tar", tar(f"{tmp_path}/escaped")),
        "link": ("a.tar", tar("corpus", link=str(tmp_path))),
        "zip": ("a.zip", zipped("../../../escaped")),
    }[kind]
    server.publish(name, content)
    with pytest.raises(UserError, match="leads outside"):
        download(name, tmp_path / "out")
    assert list(files(tmp_path)) == [f"out/.downloads/{name}"]


def test_an_archive_that_the_user_fetched_is_used_and_kept(server, tmp_path):
    server.publish("a.tar", tar("corpus/1.wav"))
    (tmp_path / "a.tar").write_bytes(server.files["/a.tar"])
    download("a.tar", tmp_path)
    assert set(files(tmp_path)) == {"a.tar", "corpus/1.wav"}
    assert server.starts == []


def test_mistakes_are_explained(server, tmp_path):
    with pytest.raises(UserError, match="Try mini-librispeech"):
        download("minilibrispeech", tmp_path, mirror=server.url)
    with pytest.raises(UserError, match=r"musan\.tar\.gz \(Not Found\)"):
        download("musan", tmp_path, mirror=server.url)
