"""One saved file, as pages of text, as an image or as a download."""

import base64
import codecs
import itertools
import json
import os
from dataclasses import dataclass
from typing import Any, Self, TypedDict
from urllib.parse import quote

from flask import Response

from cowfs.client import Client
from cowfs.errors import CowfsError

TEXT_PAGE_BYTES = 64 << 10
_LONGEST_UTF8_TAIL = 3
# SVG is left out: it is a document that can hold scripts, so it is shown as text.
_IMAGE_TYPES = {
    ".avif": "image/avif",
    ".bmp": "image/bmp",
    ".gif": "image/gif",
    ".ico": "image/x-icon",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
}


@dataclass(frozen=True)
class SavedFile:
    """A version of a file: one side of a change, or a quarantine entry."""

    path: str
    method: str
    params: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses the `source` parameter.

        It is JSON, since percent-encoding cannot carry a name that is not UTF-8.
        """
        try:
            fields = json.loads(text)
        except ValueError:
            fields = None
        match fields:
            case {"path": str(path), "id": str(entry)}:
                return cls(path, "quarantine.cat", {"id": entry})
            case {"path": str(path), "ref": str(ref), "after": bool(after)}:
                return cls(path, "cat", {"ref": ref, "path": path, "after": after})
        raise CowfsError("bad_request", "`source` names no saved file", "reload the page")


class TextPage(TypedDict):
    """One page of a saved file, with the size and the number of pages of the whole file."""

    text: str | None  # None for a binary file
    size: int
    pages: int


def text_page(client: Client, source: SavedFile, page: int) -> TextPage:
    """Reads one page. A UTF-8 character that straddles two pages belongs to the page in which it ends."""
    start = page * TEXT_PAGE_BYTES
    lead = min(start, _LONGEST_UTF8_TAIL)
    window = {"offset": start - lead, "length": lead + TEXT_PAGE_BYTES}
    reply = client.call(source.method, {**source.params, **window})
    data = base64.b64decode(reply["data"])
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decoder.decode(data[:lead])
    return {
        "text": None if b"\0" in data else decoder.decode(data[lead:], final=reply["eof"]),
        "size": reply["size"],
        "pages": max(1, -(-reply["size"] // TEXT_PAGE_BYTES)),
    }


def image(client: Client, source: SavedFile) -> Response:
    mimetype = _IMAGE_TYPES.get(os.path.splitext(source.path)[1].lower())
    if mimetype is None:
        raise CowfsError("bad_request", f"{source.path} is not shown as an image", "download it instead")
    return _whole_file(client, source, mimetype)


def download(client: Client, source: SavedFile) -> Response:
    response = _whole_file(client, source, "application/octet-stream")
    name = quote(os.path.basename(source.path), safe="", errors="replace")
    response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
    return response


def _whole_file(client: Client, source: SavedFile, mimetype: str) -> Response:
    # With the length declared, a browser knows a download that broke off from a complete one.
    size = client.call(source.method, {**source.params, "length": 1})["size"]
    pages = client.stream(source.method, source.params)
    body = itertools.chain([next(pages)], pages)
    return Response(body, mimetype=mimetype, headers={"Content-Length": str(size)})
