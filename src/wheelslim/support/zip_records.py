"""The layouts and constants of a zip file's headers, for both the writer and the verifier."""

import struct
from typing import NamedTuple

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
END64_LOCATOR = struct.Struct("<4sIQI")

DESCRIPTOR_FLAG, UTF8_FLAG = 0x8, 0x800
ZIP64_EXTRA = 1
MAX_16, MAX_32 = 0xFFFF, 0xFFFFFFFF


class LocalHeader(NamedTuple):
    """A local file header, which precedes each member's bytes. `LOCAL` is its layout."""

    signature: bytes
    version: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    zipped_size: int
    size: int
    name_size: int
    extra_size: int


class DirectoryRow(NamedTuple):
    """A member's row in the central directory. `CENTRAL` is its layout."""

    signature: bytes
    made_by: int
    version: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    zipped_size: int
    size: int
    name_size: int
    extra_size: int
    comment_size: int
    disk: int
    internal_attributes: int
    attributes: int
    offset: int
