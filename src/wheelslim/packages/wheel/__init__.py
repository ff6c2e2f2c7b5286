"""Reading and writing wheels: the zip file, RECORD, file names and metadata.

Start with `source.py` and `destination.py`. The first reads a wheel through `archive.py`, and the
second writes one through `deflater.py` and `zip_writer.py`. `split` turns a wheel into a *host
wheel* and *add-ons*, which are wheels that hold the host's GPU code. `addons.py`,
`release_metadata.py` and `device_wheel.py` write those, and `releases.py` finds them again.
"""
