"""Cubins and PTX with the features that tell twins and line information apart."""

import struct

from support.synthetic import code, make_cubin, patched

ERRATUM = b"\x01\x35\x00\x00"
_SYMBOL_TABLE = 2


def cubin_for(number, suffix="", abi=7, kernel=b"scale", flags=0, sections=None, made_from=0):
    """What ptxas makes for a target, where the code does not depend on it."""
    made_from = made_from or number  # the architecture of its PTX
    note = struct.pack("<III12sHHI", 12, 8, 1000, b"NVIDIA Corp", 2, made_from, 130)
    content = {
        ".strtab": b"\0" + kernel + b"\0",
        ".symtab": bytes(24) + struct.pack("<IBBHQQ", 1, 0x12, 0x10, 7, 0, 0),
        ".note.nv.tkinfo": b"release 12.9, -arch sm_%d%b" % (number, suffix.encode() * 9),
        ".note.nv.cuinfo": note,
        ".nv.info.kernel": attributes(erratum=number == 86),
        ".nv_debug_ptx_txt": b".target sm_%d" % number,
        ".text.kernel": code("text"),
        ".nv.constant0.kernel": code("constants", 64),
        ".nv.compat": bytes([2, 9, bool(suffix), 0, 2, 2, 1, 0]),
    } | (sections or {})
    cubin = make_cubin(list(content.items()))
    symbols_row = struct.unpack_from("<Q", cubin, 40)[0] + 2 * 64
    cubin = patched(
        patched(cubin, symbols_row + 4, bytes([_SYMBOL_TABLE])), symbols_row + 40, b"\1"
    )
    if abi == 7:
        flags |= made_from << 16 | 0x500 | number | (0x800 if suffix else 0)
    else:
        flags |= 0x6000004 | number << 8 | (0x8 if suffix else 0)
    cubin = patched(cubin, 7, bytes([0x33 if abi == 7 else 0x41, abi]))
    return patched(cubin, 48, struct.pack("<I", flags))


def attributes(erratum=False, payload=b"abcd", registers=32) -> bytes:
    sized = struct.pack("<BBH", 4, 0x17, len(payload)) + payload
    return sized + ERRATUM * erratum + struct.pack("<BBH", 3, 0x1B, registers)


# What makes a cubin differ from what `cubin_for` gives by default.
DIFFERENCES = {
    "an instruction": {"sections": {".text.kernel": code("text")[:-1] + b"\0"}},
    "a constant": {"sections": {".nv.constant0.kernel": bytes(64)}},
    "an attribute": {"sections": {".nv.info.kernel": attributes(registers=64)}},
    "a payload": {"sections": {".nv.info.kernel": attributes(payload=b"abcd" + ERRATUM)}},
    "cut attributes": {"sections": {".nv.info.kernel": attributes()[:-2]}},
    "a note": {"sections": {".note.nv.cuinfo": bytes(32)}},
    "compatibility": {"sections": {".nv.compat": bytes([2, 9, 0, 0, 2, 2, 2, 0])}},
    "another section": {"sections": {".nv.global.init": b"data"}},
    "a kernel's name": {"kernel": b"other"},
    "another flag": {"flags": 0x1000},
    "the ABI": {"abi": 8},
}

PTX = b"""//
// Made by hand
//

.version 8.5
.target sm_80
.address_size 64

.visible .entry scale(.param .u64 scale_param_0)
{
\t.local .align 4 .b8 depot[4];
\t.reg .b64 %rd<2>;
\t.loc\t1 2 0
\tld.param.u64 %rd1, [scale_param_0];
\t.loc\t2 7 3, function_name $L__info_string0, inlined_at 1 2 0
\t.loc\t2 8 3, function_name $L__info_string0+2, inlined_at 1 2 0
\t.pragma "nounroll";
\tret;
}
\t.file\t1 "/src/a.loc // b.cu"
\t.file\t2 "C:\\\\src\\\\b.cuh", 1700000000, 512
\t.section\t.debug_str
\t{
$L__info_string0:
.b8 95,90,49,102,102,0

\t}
\0"""
STRIPPED_PTX = b"""//
// Made by hand
//

.version 8.5
.target sm_80
.address_size 64

.visible .entry scale(.param .u64 scale_param_0)
{
\t.local .align 4 .b8 depot[4];
\t.reg .b64 %rd<2>;
\tld.param.u64 %rd1, [scale_param_0];
\t.pragma "nounroll";
\tret;
}
\0"""

# Replacements, in both texts, after which the line information has to stay.
OBSTACLES = {
    "-G": (b"sm_80", b"sm_80, debug"),
    "-G on the next line": (b"sm_80", b"sm_80,\ndebug"),
    "another section": (b"\0", b".section .debug_info\n{\n.b32 .debug_line\n}\n\0"),
    "old DWARF": (b"\0", b"@@DWARF .byte 0\n\0"),
    "a label in use": (b"\tret;", b"\tmov.u64 %rd1, $L__info_string0;\n\tret;"),
    ".loc before a statement": (b"\tret;", b"\t.loc 1 9 1 ret;"),
    ".loc after a statement": (b"\tret;", b"\tret; .loc 1 9 1"),
    ".loc that ends a comment": (b"\tret;", b"/*\n.loc 1 9 1 */\n\tret;"),
    ".file that ends a comment": (b"\tret;", b'/*\n.file 3 "*/ ret; //"\n'),
    "a string over lines": (b'"nounroll"', b'"no\n.loc 1 1 1\nunroll"'),
}
