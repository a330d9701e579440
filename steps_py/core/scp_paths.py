"""Encodes file paths as wav.scp entries that cannot be parsed as a command or an offset."""

import os
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes

_URI_SCHEME = "file://"
# Control characters, bytes that are not UTF-8, and the endings that an scp reader interprets.
_UNSAFE_PATH = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|(?:[\s|\]]|:\d+)\Z")


def encode_scp_path(path: Path) -> str:
    """Return the absolute `path`, as a file URI if an scp line cannot hold it literally.

    >>> encode_scp_path(Path("/a b.wav")), encode_scp_path(Path("/a b.wav|"))
    ('/a b.wav', 'file:///a%20b.wav%7C')
    """
    path = path.absolute()
    return path.as_uri() if _UNSAFE_PATH.search(str(path)) else str(path)


def decode_scp_path(entry: str) -> str:
    """Return the path in the scp value `entry`, which must not be a pipeline."""
    if entry.startswith(f"{_URI_SCHEME}/"):
        return os.fsdecode(unquote_to_bytes(entry.removeprefix(_URI_SCHEME)))
    return entry
