"""Find the addresses that host code and data use without a relocation.

The searches import NumPy, so they are imported only for a library that holds device code.
"""
