"""The verifier's own readers of libraries, fatbins, HIP bundles and zip files.

They deliberately repeat what `wheelslim.formats` does, so that a bug in the writer's readers cannot
hide itself. Start with `library.py`. It reads any library into an `Image` (`image.py`), with the
help of `elf.py`, `pe.py` or `objects.py`, and finds the fatbins and bundles in it
(`containers.py`). `joiner.py` reads the library that loads a split's add-ons.
"""
