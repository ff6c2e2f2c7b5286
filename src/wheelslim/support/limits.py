"""Upper limits on the sizes and counts that an input may declare, far above any real wheel."""

MAX_MEMBERS = 500_000
MAX_UNPACKED_BYTES = 64 * 2**30
MAX_METADATA_BYTES = 256 * 2**20
MAX_CONCATENATED = 128  # members of a concatenated slice; each may cost a decoding of the whole
MAX_SLICE_BYTES = 2_000_000_000  # just under the largest block that LZ4 allows
