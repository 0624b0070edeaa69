"""Turns the URLs of a chat's images into their bytes. Only hosts that the operator has named are ever contacted."""

import asyncio
import base64
import binascii
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

import aiohttp
from yarl import URL

from kvrelay.errors import InvalidRequestError
from kvrelay_common.chats import ImagePart
from kvrelay_common.limits import MAX_MESSAGE_BYTES

MAX_IMAGES = 512
_FETCH_S = 30.0
_MAX_REDIRECTS = 4


class _Refusal(Exception):
    """An image cannot be had. The message goes on from "the image"."""


async def load_images(images: Sequence[ImagePart], hosts: Sequence[str]) -> list[bytes]:
    """The files of a chat's images, which their parts then hold too. One that cannot be had is rejected."""
    excess = len(images) - MAX_IMAGES
    if sum(not image.in_tool_result for image in images) > MAX_IMAGES:
        raise InvalidRequestError(f"a chat may have at most {MAX_IMAGES} images, not {len(images)}", field="messages")
    files, room = [], MAX_MESSAGE_BYTES
    for image in images:
        try:
            if excess > 0 and image.in_tool_result:
                excess -= 1
                raise _Refusal(f"is among the oldest of more than {MAX_IMAGES}")
            part = image.part
            if part.HasField("image_url"):
                url = part.image_url.strip()
                part.image = _from_data_url(url) if url[:5].lower() == "data:" else await _fetch(url, hosts, room)
            if len(file := part.image) > room:
                raise _Refusal(f"takes the chat's images above {MAX_MESSAGE_BYTES} bytes")
            files.append(file)
            room -= len(file)
        except _Refusal as refusal:
            image.reject(str(refusal))
    return files


def _from_data_url(url: str) -> bytes:
    kind, comma, data = url.partition(",")
    if not comma or not kind.lower().endswith(";base64"):
        raise _Refusal("has a data URL that does not start like data:image/png;base64,")
    # Tools break long lines, escape them for a URL, use the URL alphabet or leave the padding out.
    data = "".join(unquote(data).split()).rstrip("=")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise _Refusal("has a data URL that is not valid base64") from None


def _allowed(url: URL, hosts: Sequence[str]) -> URL:
    """An entry without a port allows only the usual ports."""
    if url.scheme not in ("http", "https") or not url.host_subcomponent:
        raise _Refusal("must be given as a data URL, or an http or https URL")
    name = url.host_subcomponent.lower()
    spellings = [f"{name}:{url.port}", *([name] if url.is_default_port() else [])]
    patterns = [host.lower().replace("[", "[[]") for host in hosts]
    if not any(fnmatchcase(spelt, p) for spelt in spellings for p in patterns):
        raise _Refusal(f"is on {name[:200]}, which the coordinator's --image-hosts does not allow: send a data URL")
    return url


async def _fetch(text: str, hosts: Sequence[str], room: int) -> bytes:
    """Stops once it has more than `room` bytes."""
    try:
        url = _allowed(URL(text), hosts)
        async with asyncio.timeout(_FETCH_S), aiohttp.ClientSession() as session:
            for _ in range(_MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if 300 <= response.status < 400 and "location" in response.headers:
                        url = _allowed(url.join(URL(response.headers["location"])), hosts)
                        continue
                    if response.status != 200:
                        raise _Refusal(f"cannot be fetched: its host answered HTTP {response.status}")
                    data = bytearray()
                    while len(data) <= room and (part := await response.content.read(1 << 20)):
                        data += part
                    return bytes(data)
        raise _Refusal(f"cannot be fetched: it redirects more than {_MAX_REDIRECTS} times")
    except TimeoutError:
        raise _Refusal(f"did not arrive within {_FETCH_S:g} s") from None
    except aiohttp.ClientError as error:
        raise _Refusal(f"cannot be fetched: {type(error).__name__}") from None
    except ValueError:
        raise _Refusal("has a URL that is not valid") from None
