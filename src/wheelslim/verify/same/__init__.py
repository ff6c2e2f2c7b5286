"""Checks that an output is the same as its input, except for the changes that the options allow.

Each module compares one aspect, and raises `VerificationError` at the first difference that is not
allowed. Throughout, `old` and `before` are the input, and `new` and `after` are the output.

Start with `members` for the files of a wheel, `host_code` for the CPU code of a library, `slices`
for its GPU code, and `gpu_coverage` for which GPU code may be removed.
"""
