"""Find host code and data that refer to a fatbin or HIP bundle without a relocation.

wheelslim cannot update such a reference, so the container that it points at must keep its address.
That container is called pinned. Start with `pins.py`, which decides what is pinned. It searches
machine code with `x86.py` or `aarch64.py`, and data with `search.py`.
"""
