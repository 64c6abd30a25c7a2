"""Every connection here goes to a mock on loopback. Other addresses are only classified."""

import asyncio
import base64
import copy
import gzip
import os
import shutil
import socket
import ssl
import subprocess
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from autodeploy.errors import InvalidRequestError
from autodeploy.serve import image_fetch
from autodeploy.serve.settings import ServerSettings

FILE = bytes(range(256)) * 4
BOMB = gzip.compress(bytes(64 * 2**20), 1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        kind, _, rest = self.path[1:].partition("/")
        with suppress(OSError):
            if kind == "file":
                self.answer(200, FILE)
            elif kind == "echo":
                self.answer(200, rest.encode())
            elif kind in ("to", "loop"):
                self.answer(302, b"", {"Location": unquote(rest) or self.path, "Set-Cookie": "session=1"})
            elif kind == "encoded":
                self.answer(200, BOMB if rest == "bomb" else gzip.compress(FILE), {"Content-Encoding": "gzip"})
            elif kind == "brotli":
                self.answer(200, FILE, {"Content-Encoding": "br"})
            elif kind == "short":
                self.answer(200, FILE, {"Content-Length": 2 * len(FILE)})
            elif kind == "banner":
                self.wfile.write(b"SECRET banner\r\n\r\n")
            elif kind in ("endless", "drip"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while not self.server.is_closing.wait(0.02 if kind == "drip" else 0):
                    self.wfile.write(b"x" if kind == "drip" else FILE)
            else:
                self.answer(404, b"SECRET page")

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(host="127.0.0.1", tls=None):
    with ThreadingHTTPServer((host, 0), Handler) as server:
        server.seen = []
        server.is_closing = threading.Event()
        server.port = server.server_address[1]
        server.url = f"http://{host}:{server.port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()


@pytest.fixture
def mock():
    with serving() as server:
        yield server


@pytest.fixture
def inner(monkeypatch):
    """A second mock. It plays a private host, while `mock` plays a public one."""
    monkeypatch.setattr(image_fetch, "is_public", lambda address: address == "127.0.0.1")
    with serving("127.0.0.2") as server:
        yield server


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Stands in for DNS. A name maps to its successive answers, of which the last one stays."""
    answers = {}
    real = socket.getaddrinfo

    def look_up(host, port, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name not in answers:
            return real(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        addresses = answers[name].pop(0) if answers[name][1:] else answers[name][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


def chat(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]


def resolve(messages, **settings):
    return asyncio.run(image_fetch.resolve_images(messages, ServerSettings(**settings)))


def fetch(url, **settings):
    return resolve(chat(url), **settings)[0]["content"][0]["image"]


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert image_fetch.is_public(address)


def test_all_other_addresses_are_private():
    addresses = """
        0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
        172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 224.0.0.1 239.1.1.1 240.0.0.1
        255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1
        64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: 3fff::1 fc00::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff0e::1
    """
    assert [address for address in addresses.split() if image_fetch.is_public(address)] == []


def test_images_keep_their_places_and_the_chat_is_unchanged(mock):
    data_url = f"data:image/png;base64,{base64.b64encode(FILE).decode()}"
    text = {"type": "text", "text": mock.url}
    parts = [{"type": "image_url", "image_url": f"{mock.url}/echo/a"}, text, {"type": "image", "url": data_url}]
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": parts}, *chat(f"{mock.url}/echo/b")]
    before = copy.deepcopy(messages)
    assert [message["content"] for message in resolve(messages, allow_private_image_urls=True)] == [
        "Hi",
        [{"type": "image", "image": b"a"}, text, {"type": "image", "image": data_url}],
        [{"type": "image", "image": b"b"}],
    ]
    assert messages == before


def test_images_are_counted_over_all_messages_before_any_is_fetched(mock):
    messages = chat(f"{mock.url}/file", "data:,") + chat("data:,")
    with pytest.raises(InvalidRequestError, match=r"3 images.*max_images"):
        resolve(messages, max_images=2, allow_private_image_urls=True)
    assert not mock.seen
    resolve(messages, max_images=3, allow_private_image_urls=True)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "a.test"])
def test_loopback_is_rejected_in_every_spelling(mock, names, host):
    names["a.test"] = [["127.0.0.1"]]
    with pytest.raises(InvalidRequestError, match="allow_private_image_urls"):
        fetch(f"http://{host}:{mock.port}/file")
    assert not mock.seen


def test_every_hop_is_checked(mock, inner):
    assert fetch(f"{mock.url}/to/{quote('/to//file')}") == FILE
    url = f"{mock.url}/to//to/{quote(inner.url)}/file"
    with pytest.raises(InvalidRequestError, match="private address"):
        fetch(url)
    assert not inner.seen
    assert fetch(url, allow_private_image_urls=True) == FILE


def test_one_private_address_among_several_is_enough(mock, inner, names):
    names["a.test"] = [["127.0.0.1", "127.0.0.2"]]
    with pytest.raises(InvalidRequestError, match="private address"):
        fetch(f"http://a.test:{mock.port}/file")


def test_the_address_that_was_checked_is_used(mock, inner, names):
    names["a.test"] = [["127.0.0.1"], ["127.0.0.2"]]
    assert fetch(f"http://a.test:{mock.port}/echo/a?b=%2F") == b"a?b=%2F"
    assert mock.seen[0][1]["Host"] == f"a.test:{mock.port}"


def test_the_next_address_is_tried(mock, names):
    names["a.test"] = [["127.0.0.2", "127.0.0.1"]]
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", mock.port))
        assert fetch(f"http://a.test:{mock.port}/file", allow_private_image_urls=True) == FILE


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_a_certificate_must_fit_the_name(names, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a.test -addext subjectAltName=DNS:a.test"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    names |= {"a.test": [["127.0.0.1"]], "b.test": [["127.0.0.1"]]}
    monkeypatch.setattr(image_fetch, "_tls_context", image_fetch._tls_context.__wrapped__)
    with serving(tls=tls) as server:
        a, b = (f"https://{name}:{server.port}" for name in names)
        with pytest.raises(InvalidRequestError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(f"{a}/file", allow_private_image_urls=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert fetch(f"{a}/file", allow_private_image_urls=True) == FILE
        with pytest.raises(InvalidRequestError, match="Hostname mismatch"):
            fetch(f"{a}/to/{b}/file", allow_private_image_urls=True)


def test_no_proxy_credentials_or_cookies_are_used(mock, inner, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, inner.url)
    for name, value in {"no_proxy": "", "NO_PROXY": "", "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    assert fetch(f"{mock.url}/to//file") == FILE
    assert not inner.seen
    assert {name for _, headers in mock.seen for name in headers} == {"Host", "Accept", "Accept-Encoding", "User-Agent"}
    with pytest.raises(InvalidRequestError, match="user name or password") as error:
        fetch(f"http://me:secret@127.0.0.1:{mock.port}/file")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("path", ["file", "encoded"])
def test_the_size_limit_is_exact(mock, path):
    assert fetch(f"{mock.url}/{path}", allow_private_image_urls=True, max_image_bytes=len(FILE)) == FILE
    with pytest.raises(InvalidRequestError, match="max_image_bytes"):
        fetch(f"{mock.url}/{path}", allow_private_image_urls=True, max_image_bytes=len(FILE) - 1)


@pytest.mark.parametrize("path", ["endless", "encoded/bomb"])
def test_a_huge_body_takes_little_memory(mock, path):
    fetch(f"{mock.url}/file", allow_private_image_urls=True)  # Its imports are not counted.
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="max_image_bytes"):
            fetch(f"{mock.url}/{path}", allow_private_image_urls=True, max_image_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_the_time_limit_covers_the_whole_download(mock):
    with pytest.raises(InvalidRequestError, match="image_fetch_seconds"):
        fetch(f"{mock.url}/drip", allow_private_image_urls=True, image_fetch_seconds=0.2)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "status 404"),
        ("loop", "redirected more than 5"),
        ("short", "cut short"),
        ("banner", "not HTTP"),
        ("brotli", "Content-Encoding"),
        ("to/data:,x", "valid"),
        ("to/http://127.0.0.1:x/", "valid"),
    ],
)
def test_a_failed_download_names_its_image_and_quotes_nothing(mock, path, message):
    with pytest.raises(InvalidRequestError, match=f"Image 1 .*{message}") as error:
        resolve(chat("data:,", f"{mock.url}/{path}"), allow_private_image_urls=True)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    "url",
    [None, 3, "", "\0", "\ud800", "http://", "http://[", "http://\ud800/", "http://xn--/", "http://127.0.0.1:99999/"],
    ids=ascii,
)
def test_bad_urls_are_request_errors(url, tmp_path):
    with pytest.raises(InvalidRequestError, match="Image 0"):
        fetch(url, allowed_image_folder=tmp_path, allow_private_image_urls=True)


def test_files_are_confined_to_their_folder(mock, tmp_path):
    folder = tmp_path / "images"
    secret = tmp_path / "images-private" / "a"
    for path in (folder / "a b.png", secret):
        path.parent.mkdir()
        path.write_bytes(FILE)
    (folder / "out").symlink_to(secret)
    (folder / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    url = (folder / "a b.png").as_uri()
    for name in (url, str(folder / "a b.png"), "a b.png"):
        assert fetch(name, allowed_image_folder=tmp_path / "alias") == FILE
        with pytest.raises(InvalidRequestError, match="need a server started with --allowed_image_folder"):
            fetch(name)
    escapes = [secret.as_uri(), f"{folder.as_uri()}/%2E%2E/images-private/a", "../images-private/a", "out"]
    for name in [*escapes, "loop/../out", "../missing", "missing", "pipe", "loop", "."]:
        with pytest.raises(InvalidRequestError, match="is no file in the server's"):
            fetch(name, allowed_image_folder=folder)
    with pytest.raises(InvalidRequestError, match="max_image_bytes"):
        fetch(url, allowed_image_folder=folder, max_image_bytes=10)
    with pytest.raises(InvalidRequestError, match=r"not at a valid http\(s\) URL"):
        fetch(f"{mock.url}/to/{quote(url)}", allowed_image_folder=folder, allow_private_image_urls=True)
