"""Read and edit ELF libraries, programs and object files.

Start with `Elf` in `library.py`, which edits a linked file in three steps. `pointers.py` finds
what points at the device code, `layout.py` plans the new sections and segments, and `writer.py`
writes the file. No address of host code or host data ever changes. `unlinked.py` edits object
files and static archives, and `builder.py` builds small new libraries. All of them read the ELF
headers through `tables.py`.
"""
