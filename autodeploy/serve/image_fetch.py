"""Fetches the images that a chat names, from the places that the server's settings allow."""

import asyncio
import ipaddress
import os
import re
import socket
import ssl
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from autodeploy import __version__
from autodeploy.errors import InvalidRequestError, describe
from autodeploy.inputs.chat import detail_of
from autodeploy.serve.settings import ServerSettings

MAX_REDIRECTS = 5
_SOURCE_KEYS = ("image", "image_url", "url", "path")
_HEADERS = {"Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity", "User-Agent": f"autodeploy/{__version__}"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
# Python's own tables call parts of these global, depending on its release. The last is Azure's host endpoint.
_NOT_PUBLIC = [
    ipaddress.ip_network(network)
    for network in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20", "168.63.129.16/32")
]
# A look-up cannot be cancelled, so slow ones must not use up the threads that other requests need.
_LOOKUPS = ThreadPoolExecutor(32, thread_name_prefix="autodeploy-dns")


class _ImageRejected(Exception):
    """Says why an image cannot be used. Its text completes a sentence that starts with "Image 0"."""


async def resolve_images(messages: list[dict[str, Any]], settings: ServerSettings) -> list[dict[str, Any]]:
    """Fetches all images of a chat at once.

    Args:
        messages: The chat, which is not changed.
        settings: The limits, and the places that images may come from.

    Returns:
        A copy of the chat in which every image part holds a file's bytes or a data: URL.

    Raises:
        InvalidRequestError: If there are too many images, or one is not allowed or cannot be fetched.
    """
    copies = []
    locations: list[tuple[list[Any], int]] = []  # For each image, a copied list of parts and its index in that.
    for message in messages:
        content = message.get("content")
        if isinstance(content, dict):
            content = [content]
        if isinstance(content, list | tuple):
            parts = list(content)
            locations += [(parts, index) for index, part in enumerate(parts) if _is_image(part)]
            message = message | {"content": parts}
        copies.append(message)
    if len(locations) > settings.max_images:
        raise InvalidRequestError(
            f"The request has {len(locations)} images, and this server takes {settings.max_images} (--max_images)."
        )
    tasks = []
    for number, (parts, index) in enumerate(locations):
        tasks.append(asyncio.create_task(_load(parts[index], number, settings)))
    try:
        images = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    for (parts, index), image in zip(locations, images, strict=True):
        detail = detail_of(parts[index])
        parts[index] = {"type": "image", "image": image}
        if detail != "auto":
            parts[index]["detail"] = detail
    return copies


def is_public(address: str) -> bool:
    """Whether an IP address belongs to a host on the open internet."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64:
            ip = ipaddress.IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _NOT_PUBLIC)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _source_of(part: dict[str, Any], number: int) -> str:
    """Returns the URL or path in an image part."""
    sources = [part[key] for key in _SOURCE_KEYS if part.get(key) is not None]
    if len(sources) == 1:
        source = sources[0]
        if isinstance(source, dict):
            source = source.get("url")
        if source and isinstance(source, str):
            return source
    raise InvalidRequestError(f"Image {number} needs exactly one URL, as in {{'image_url': {{'url': ...}}}}.")


async def _load(part: dict[str, Any], number: int, settings: ServerSettings) -> str | bytes:
    source = _source_of(part, number)
    prefix = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*):", source)
    scheme = prefix[1].lower() if prefix else "file"
    try:
        if scheme == "data":
            return source
        if scheme == "file":
            return await asyncio.to_thread(_read_file, source, settings)
        async with asyncio.timeout(settings.image_fetch_seconds):
            return await _download(httpx.URL(source), settings)
    except _ImageRejected as error:
        problem = str(error)
    except TimeoutError:
        problem = f"took more than {settings.image_fetch_seconds:g} s to fetch (--image_fetch_seconds)."
    except (httpx.InvalidURL, ValueError):
        problem = "has a URL that is not valid, or is redirected to one."
    except httpx.ProtocolError:  # Its text would quote what a service that is no web server has said.
        problem = "cannot be fetched: the answer is cut short, or is not HTTP."
    except (httpx.HTTPError, OSError, zlib.error) as error:
        problem = f"cannot be fetched ({describe(error)})."
    raise InvalidRequestError(f"Image {number} {problem}")


def _read_file(source: str, settings: ServerSettings) -> bytes:
    if settings.allowed_image_folder is None:
        raise _ImageRejected(
            "is no data: or http(s) URL. Send one of those. Files need a server started with --allowed_image_folder."
        )
    if source.lower().startswith("file:"):
        url = urlsplit(source)
        if url.netloc not in ("", "localhost"):
            raise _ImageRejected("names a file on another host. Write file:///path.")
        source = unquote(url.path)
    folder = Path(os.path.realpath(settings.allowed_image_folder))
    try:  # Without `strict`, a loop of links would leave the links after it unresolved.
        path = Path(os.path.realpath(folder / source, strict=True))
    except OSError:
        path = None
    # One text for all cases, so that it does not tell which files exist outside.
    if path is None or not path.is_relative_to(folder) or not path.is_file():
        raise _ImageRejected("is no file in the server's --allowed_image_folder.")
    try:
        with path.open("rb") as file:
            return _within_limit(file.read(settings.max_image_bytes + 1), settings)
    except OSError as error:
        raise _ImageRejected(f"cannot be read ({error.strerror}).") from None


async def _download(url: httpx.URL, settings: ServerSettings) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        addresses = await _allowed_addresses(url, settings)
        # A bare transport knows no proxy variables, .netrc or cookies. A new one per hop checks each certificate.
        async with (
            httpx.AsyncHTTPTransport(verify=await asyncio.to_thread(_tls_context)) as transport,
            aclosing(await _get(transport, url, addresses, settings)) as response,
        ):
            if not response.has_redirect_location:
                return await _body(response, settings)
            url = url.join(response.headers["Location"])
    raise _ImageRejected(f"is redirected more than {MAX_REDIRECTS} times.")


async def _allowed_addresses(url: httpx.URL, settings: ServerSettings) -> list[str]:
    """Looks up a URL's host, and returns its addresses if the server may connect to all of them."""
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise _ImageRejected("is not at a valid http(s) URL. Send one, or a data: URL.")
    if url.userinfo:
        raise _ImageRejected("has a user name or password in its URL. Send a signed URL or a data: URL.")
    addresses = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, _look_up, url.raw_host)
    if not settings.allow_private_image_urls and not all(map(is_public, addresses)):
        raise _ImageRejected(
            "is at a private address, or is redirected to one. Send it as a data: URL, or start the server with"
            " --allow_private_image_urls."
        )
    return addresses


def _look_up(host: bytes) -> list[str]:
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(socket_address[0]) for *_, socket_address in records]
    return list(dict.fromkeys(addresses))


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str], settings: ServerSettings
) -> httpx.Response:
    """Connects to an address that was checked, since a second look-up of the name could give another."""

    async def ask(address: str, connect_seconds: float | None) -> httpx.Response:
        headers = _HEADERS | {"Host": url.netloc.decode()}
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": connect_seconds}}
        request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        return await transport.handle_async_request(request)

    for address in addresses[:-1]:
        try:
            return await ask(address, settings.image_fetch_seconds / 4)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await ask(addresses[-1], None)


async def _body(response: httpx.Response, settings: ServerSettings) -> bytes:
    if response.status_code != 200:
        raise _ImageRejected(f"cannot be fetched: its server answers with status {response.status_code}.")
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip"):
        raise _ImageRejected("comes in a Content-Encoding that was not asked for. Send it as a data: URL.")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        _within_limit(data, settings)
    if encoding != "gzip":  # Object stores send a file as it was stored, whatever was asked for.
        return bytes(data)
    unpack = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress
    return _within_limit(await asyncio.to_thread(unpack, data, settings.max_image_bytes + 1), settings)


def _within_limit(data: Any, settings: ServerSettings) -> Any:
    if len(data) > settings.max_image_bytes:
        raise _ImageRejected(f"has more than {settings.max_image_bytes:,} bytes (--max_image_bytes). Scale it down.")
    return data
