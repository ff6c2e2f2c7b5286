"""Bounds on what an input may claim, all well above any real wheel."""

MAX_MEMBERS = 500_000
MAX_UNPACKED_BYTES = 64 * 2**30
MAX_METADATA_BYTES = 256 * 2**20
MAX_CONCATENATED = 128  # members of one slice, which may be decoded once for each
MAX_SLICE_BYTES = 2_000_000_000  # LZ4 blocks end just above this
