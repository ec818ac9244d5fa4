"""The bytes behind an image's URL. No address is fetched and no file is read unless the operator allows it."""

import asyncio
import base64
import reprlib
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote_to_bytes

from yarl import URL

from xpuray.config.settings import Settings
from xpuray.errors import RequestError, image_error

MAX_FILE_BYTES = 16 * 2**20
FETCH_DEADLINE_S = 10.0
MAX_REDIRECTS = 3
MAX_URL_LENGTH = 8192

_SEND_DATA = "Send the image itself, in base64"


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """Its media type is passed over, as clients often state a wrong one."""
    header, _, payload = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        return base64.b64decode(unquote_to_bytes(payload) + b"==")  # some clients leave the padding out
    except ValueError:
        raise image_error("Its data is not base64. A data URL has the form data:image/png;base64,DATA.") from None


async def fetch(address: str, settings: Settings) -> bytes:
    try:
        url = URL(address if len(address) <= MAX_URL_LENGTH else "")
        async with asyncio.timeout(FETCH_DEADLINE_S):
            if url.scheme == "file":
                return await asyncio.to_thread(_read_file, url, settings.allowed_local_media_path)
            return await _download(url, settings.allowed_media_domains)
    except RequestError:
        raise
    except TimeoutError:
        raise image_error(f"It did not arrive within {FETCH_DEADLINE_S:.0f} s. {_SEND_DATA}.") from None
    except ValueError:
        raise image_error(f"Its URL is not valid. {_SEND_DATA}.") from None


def _read_file(url: URL, folder: str | None) -> bytes:
    if not folder:
        raise image_error(f"This server reads no files. {_SEND_DATA}, or start it with --allowed-local-media-path.")
    try:
        path = Path(url.path).resolve()
        if url.host in (None, "", "localhost") and path.is_relative_to(Path(folder).resolve()) and path.is_file():
            with path.open("rb") as file:
                return _within_limit(file.read(MAX_FILE_BYTES + 1))
    except (OSError, RuntimeError):  # the latter for a loop of links
        pass
    # One message for all, so that it tells nothing of what lies outside.
    raise image_error(f"{reprlib.repr(url.path)} is not a readable file under --allowed-local-media-path.")


async def _download(url: URL, hosts: Collection[str]) -> bytes:
    import aiohttp

    try:
        async with aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session:
            for _ in range(MAX_REDIRECTS + 1):
                _check_host(url, hosts)
                async with session.get(url, allow_redirects=False) as response:
                    if 300 <= response.status < 400 and "Location" in response.headers:
                        url = url.join(URL(response.headers["Location"]))
                        continue
                    if response.status != 200:
                        raise image_error(f"Its host answered with the status {response.status}. Check the URL.")
                    try:
                        return _within_limit(await response.content.readexactly(MAX_FILE_BYTES + 1))
                    except asyncio.IncompleteReadError as whole:
                        return whole.partial
    except aiohttp.ClientError as error:
        raise image_error(f"It could not be fetched ({type(error).__name__}). Check the URL.") from None
    raise image_error(f"Its URL redirects more than {MAX_REDIRECTS} times. Give the last address.")


def _check_host(url: URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https") or not (host := url.host_subcomponent):
        raise image_error(f"Its URL must begin with data:, http:// or https://. {_SEND_DATA}.")
    if "*" not in hosts and host.lower() not in hosts:
        raise image_error(
            f"This server does not fetch from {reprlib.repr(host)}. {_SEND_DATA}, or add it to --allowed-media-domains."
        )


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise image_error(f"Its file is over the limit of {MAX_FILE_BYTES >> 20} MiB. Send a smaller one.")
    return data
