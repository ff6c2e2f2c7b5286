"""Reading and writing wheels: the zip file, RECORD, file names and metadata.

Start with `source.py`, which reads a wheel through `archive.py`. Then read `destination.py`, which
writes a wheel through `deflater.py` and `zip_writer.py`.

`split` turns a wheel into a *host wheel* and *add-ons*, which are wheels that hold the host's GPU
code. `addons.py`, `release_metadata.py` and `device_wheel.py` write the add-ons and the host's
requirements on them. `releases.py` finds a host's add-ons in a folder.
"""
