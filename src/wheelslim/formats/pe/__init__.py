"""Read and edit 64-bit Windows libraries and programs (PE files).

Start with `Pe` in `library.py`, which finds the device code and decides what to cut from the file.
`tables.py` reads the headers, and `writer.py` writes the edited file.
"""
