"""Find host code and data that refer to a fatbin or HIP bundle without a relocation.

wheelslim cannot update such a reference, so the fatbin or bundle must keep its address. It is then
called "pinned". Start with `pins.py`, which decides what is pinned. That module searches machine
code with `x86.py` or `aarch64.py`, and data with `search.py`.
"""
