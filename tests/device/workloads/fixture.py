"""Load a fixture library after the real CUDA runtime, and launch its kernels."""

import ctypes
import json
import sys

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
checksum = ctypes.c_ulonglong()
error = ctypes.CDLL(sys.argv[2]).fixture_run(ctypes.byref(checksum))
print(json.dumps({"error": error, "checksum": checksum.value}))
