"""The records of a zip file."""

import struct

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
END64_LOCATOR = struct.Struct("<4sIQI")

DESCRIPTOR_FLAG, UTF8_FLAG = 0x8, 0x800
ZIP64_EXTRA = 1
MAX_16, MAX_32 = 0xFFFF, 0xFFFFFFFF
