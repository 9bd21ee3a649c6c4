"""What a file's header promises, and whether the file keeps that promise.

The decoders return a truncated WAV, AIFF, SPHERE, Ogg or MP3 file shorter without a word, and
libsndfile takes several times longer to open a file than its header takes to read.
"""

import os
import re
import struct
from typing import NamedTuple

_HEAD_BYTES = 4096
# Programs that write to a pipe cannot know the size, and put 0 or nearly 2 or 4 GiB in its place.
_PLACEHOLDER_SIZES = (range(1), range(0x7EFF_F000, 0x8000_1000), range(0xFFFF_F000, 0x1_0000_0000))
_LARGEST_OGG_PAGE = 65_307

TRUNCATED = "is truncated: it ends before its header says"


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


def plain_header(descriptor: int, size: int) -> Header | None:
    """The header of an evidently complete FLAC or integer WAV file; None for anything else."""
    head = os.pread(descriptor, 64, 0)
    if len(head) < 64:
        return None
    if head.startswith(b"fLaC"):
        return _complete_flac(descriptor, size, head)
    if head.startswith(b"RIFF") and head[8:16] == b"WAVEfmt ":
        encoding, channels, rate, _, width, bits = struct.unpack_from("<HHIIHH", head, 20)
        start, promised = _chunk(descriptor, b"data", "<")
        is_integer = encoding == 1 and bits in (8, 16, 24, 32) and width * 8 == channels * bits
        is_whole = 0 < width <= promised and 0 <= size - start - promised <= _HEAD_BYTES
        if is_integer and rate and is_whole:
            return Header(promised // width, rate, channels)
    return None


def length_problem(descriptor: int, size: int) -> str | None:
    """Why a decoder would give less than the whole recording, if the header shows it."""
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    if head.startswith(b"OggS"):
        return _ogg_problem(descriptor, size, head)
    end = _promised_bytes(descriptor, head)
    # A recorder that dies leaves the size that it last wrote. Chunks, tags or zeros may follow.
    goes_on = end and head.startswith(b"RIFF") and size - end > _HEAD_BYTES
    if goes_on and not re.match(rb"\0?[\w ]{3}|\0+\Z", os.pread(descriptor, _HEAD_BYTES, end)):
        return "goes on after its header says; repair it with `ffmpeg -ignore_length 1`"
    return TRUNCATED if end > size else None


def _complete_flac(descriptor: int, size: int, head: bytes) -> Header | None:
    smallest_block, block = struct.unpack_from(">HH", head, 8)
    packed = int.from_bytes(head[18:26])
    header = Header(packed & (2**36 - 1), packed >> 44, (packed >> 41 & 7) + 1)
    if not (header.frames and header.rate and block) or smallest_block != block:
        return None
    # Each block starts with a sync code, two bytes and its number, which is coded like UTF-8.
    last = (header.frames - 1) // block
    if last > 0x10FFFF:
        return None
    number = chr(last).encode("utf-8", "surrogatepass")
    largest = int.from_bytes(head[15:18]) or 2**16
    tail = os.pread(descriptor, largest, max(size - largest, 0))
    at = len(tail)
    while (at := tail.rfind(b"\xff\xf8", 0, at)) >= 0:
        if tail.startswith(number, at + 4):
            return header
    return None


def _promised_bytes(descriptor: int, head: bytes) -> int:
    """Where the header says that the audio ends; 0 if it does not say."""
    if head.startswith((b"RIFF", b"RIFX", b"FORM")):
        name = b"SSND" if head.startswith(b"FORM") else b"data"
        start, promised = _chunk(descriptor, name, "<" if head.startswith(b"RIFF") else ">")
        return 0 if any(promised in sizes for sizes in _PLACEHOLDER_SIZES) else start + promised
    if head.startswith(b"RF64"):
        return _chunk(descriptor, b"data", "<")[0] + int.from_bytes(head[28:36], "little")
    if head.startswith(b"NIST_1A") and b"embedded" not in head[:1024]:
        fields = dict(re.findall(rb"(\w+) -(?:i|s\d+) (\d+)", head[:1024]))
        width = int(fields.get(b"channel_count", 1)) * int(fields.get(b"sample_n_bytes", 1))
        return 1024 + width * int(fields.get(b"sample_count", 0))
    return _promised_mp3_bytes(descriptor, head)


def _promised_mp3_bytes(descriptor: int, head: bytes) -> int:
    start = 0
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    # The first frame may be a Xing or Info tag: flags, a count of frames and a count of bytes.
    tag = rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})"
    found = re.match(tag, os.pread(descriptor, 64, start), re.DOTALL)
    # Encoders differ in whether they count ID3 tags, which may have been rewritten since.
    return int.from_bytes(found[1]) * 49 // 50 if found else 0


def _chunk(descriptor: int, name: bytes, byte_order: str) -> tuple[int, int]:
    """The start and declared size of a RIFF or AIFF chunk's content; zeros if there is none."""
    at = 12
    while len(label := os.pread(descriptor, 8, at)) == 8 and label[0]:
        [size] = struct.unpack_from(byte_order + "I", label, 4)
        if label.startswith(name):
            return at + 8, size
        at += 8 + size + size % 2
    return 0, 0


def _ogg_problem(descriptor: int, size: int, head: bytes) -> str | None:
    tail = os.pread(descriptor, _LARGEST_OGG_PAGE, max(size - _LARGEST_OGG_PAGE, 0))
    at = tail.rfind(b"OggS\0")
    if at < 0 or at + 27 > len(tail):
        return TRUNCATED
    serial = tail[at + 14 : at + 18]
    # Each stream announces itself on a page at the start, unless it was appended to another.
    if not re.search(rb"OggS\0\x02.{8}" + re.escape(serial), head, re.DOTALL):
        return "is several Ogg streams in a row; convert it to FLAC"
    body = at + 27 + tail[at + 26]
    return TRUNCATED if body + sum(tail[at + 27 : body]) > len(tail) else None
