"""Parses the length that an audio header declares, because libsndfile ignores truncation."""

import re
import struct
from collections.abc import Iterator
from mmap import mmap
from typing import Literal, NamedTuple

Content = bytes | mmap

_MAX_OGG_PAGE_BYTES = 27 + 255 + 255 * 255
_OGG_END_OF_STREAM = 4


class _ChunkLayout(NamedTuple):
    first_offset: int
    id_bytes: int
    size_bytes: int
    byte_order: Literal["little", "big"]
    alignment: int
    size_includes_header: bool = False


_CHUNK_LAYOUTS = {
    b"RIFF": _ChunkLayout(12, 4, 4, "little", 2),
    b"RF64": _ChunkLayout(12, 4, 4, "little", 2),
    b"RIFX": _ChunkLayout(12, 4, 4, "big", 2),
    b"FORM": _ChunkLayout(12, 4, 4, "big", 2),  # AIFF and 8SVX
    b"caff": _ChunkLayout(8, 4, 8, "big", 1),
    b"riff": _ChunkLayout(40, 16, 8, "little", 8, size_includes_header=True),  # Wave64
}


def get_declared_size(content: Content) -> int | None:
    """Return the minimum file size in bytes according to the header, or None if it has none."""
    start = _skip_id3_tag(content)
    magic = content[start : start + 4]
    if magic in _CHUNK_LAYOUTS:
        offset, size = _find_sample_chunk(content, start) or (0, 0)
    elif magic in (b".snd", b"dns.") and len(content) >= start + 12:
        offset, size = struct.unpack_from(">II" if magic == b".snd" else "<II", content, start + 4)
    elif magic == b"NIST":
        return _get_sphere_size(content)
    elif magic[:1] == b"\xff":
        return _get_mpeg_size(content, start)
    else:
        return None
    # A program that writes to a pipe cannot know the size, and declares about the largest one.
    is_placeholder = any(0 <= 2**bits - size <= 2**24 + 2**16 for bits in (31, 32, 63, 64))
    return offset + size if size and not is_placeholder else None


def lacks_end_marker(content: Content) -> bool:
    """Return whether `content` is Ogg and its last complete page does not end the stream."""
    if content[:4] != b"OggS":
        return False
    tail = content[-2 * _MAX_OGG_PAGE_BYTES :]
    for page in reversed(list(re.finditer(rb"OggS\0([\0-\7]).{20}(.)", tail, re.DOTALL))):
        table_end = page.end() + page[2][0]
        if table_end + sum(tail[page.end() : table_end]) <= len(tail):
            return not page[1][0] & _OGG_END_OF_STREAM
    return True


def repair_streamed_wav(content: Content) -> bytes | None:
    """Return a copy with true sizes if `content` is a WAV whose writer left them at 0."""
    if content[:4] != b"RIFF" or not (chunk := _find_sample_chunk(content, 0)):
        return None
    offset, size = chunk
    if size or int.from_bytes(content[4:8], "little") > offset or len(content) >= 2**32:
        return None
    riff_size, data_size = (struct.pack("<I", len(content) - start) for start in (8, offset))
    return b"RIFF" + riff_size + content[8 : offset - 4] + data_size + content[offset:]


def _skip_id3_tag(content: Content) -> int:
    if content[:3] != b"ID3":
        return 0
    return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(content[6:10])))


def _find_sample_chunk(content: Content, start: int) -> tuple[int, int] | None:
    """Return the offset and the declared size of the chunk that holds the samples."""
    rf64_size = None
    for chunk_id, offset, size in _iterate_chunks(content, start):
        if chunk_id == b"ds64":
            rf64_size = int.from_bytes(content[offset + 8 : offset + 16], "little")
        elif chunk_id in (b"data", b"SSND", b"BODY"):
            return offset, rf64_size or size
    return None


def _iterate_chunks(content: Content, start: int) -> Iterator[tuple[bytes, int, int]]:
    layout = _CHUNK_LAYOUTS[content[start : start + 4]]
    header_bytes = layout.id_bytes + layout.size_bytes
    position = start + layout.first_offset
    while (offset := position + header_bytes) <= len(content):
        size = int.from_bytes(content[position + layout.id_bytes : offset], layout.byte_order)
        size = max(size - header_bytes * layout.size_includes_header, 0)
        yield content[position : position + 4], offset, size
        position = offset + size + -size % layout.alignment


def _get_sphere_size(content: Content) -> int | None:
    header_size = re.match(rb"NIST_1A\s+(\d{1,9})", content[:32])
    header = content[: int(header_size[1])] if header_size else b""
    fields = dict(re.findall(rb"^(\w+) -\w+ (\d{1,18})\s*$", header, re.MULTILINE))
    if not header_size or b"sample_count" not in fields or b"embedded-" in header:
        return None  # "embedded-" marks compressed samples.
    frame_bytes = int(fields.get(b"channel_count", 1)) * int(fields.get(b"sample_n_bytes", 1))
    return int(header_size[1]) + int(fields[b"sample_count"]) * frame_bytes


def _get_mpeg_size(content: Content, start: int) -> int | None:
    """Read the byte count in the Xing, Info or VBRI header of the first frame."""
    frame = content[start : start + 64]
    if xing := re.search(rb"(?:Xing|Info)\0\0\0(.)", frame, re.DOTALL):
        has_frame_count, has_byte_count = xing[1][0] & 1, xing[1][0] & 2
        offset = xing.end() + 4 * has_frame_count if has_byte_count else None
    else:
        offset = 46 if frame[36:40] == b"VBRI" else None
    # Encoders differ on whether the count includes the ID3 tag, so `start` is not added.
    return int.from_bytes(frame[offset : offset + 4], "big") if offset else None
