"""Give a PE file something that passes for an Authenticode signature."""

import struct

import pefile

from support.synthetic import code, patched


def signed(library: bytes) -> bytes:
    certificate = struct.pack("<IHH", 1024, 0x200, 2) + code("signature", 1016)
    place = pefile.PE(data=library).OPTIONAL_HEADER.DATA_DIRECTORY[4].get_file_offset()
    return patched(library, place, struct.pack("<II", len(library), 1024)) + certificate
