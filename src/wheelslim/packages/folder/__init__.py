"""Reading and replacing files on disk: a folder, such as an environment, or a single library.

Start with `source.py`, which lists and reads the files, and `destination.py`, which replaces them.
`records.py` updates the lists of installed files that pip and conda keep. `replacing.py` checks
that a file can be replaced, and gives the new file the old one's owner and attributes.
"""
