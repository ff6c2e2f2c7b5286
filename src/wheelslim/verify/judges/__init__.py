"""Checks that the output will work for the programs that consume it.

Each module stands for one consumer, and can be read by itself: `metadata.py` for PyPI, `linker.py`
for the dynamic linker, `debugger.py` for gdb, and `checksums.py` for a package that checks its own
files. `joiner.py` really runs the library that loads a split's add-ons.
"""
