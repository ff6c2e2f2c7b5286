"""Readers and writers of file formats. Nothing here knows about wheels, options or plans.

GPU code is stored in containers, which are CUDA fatbins (`cuda/`) or HIP bundles (`hip/`). The
containers are embedded in binaries, which are ELF files (`elf/`), PE files (`pe/`) or static
archives (`ar.py`). `references/` finds the host code that points at a container, and `joiner/`
builds the library that loads containers from add-on wheels.

Start with `containers.py` and `binary.py`, which define the interfaces that other packages use.
`detect.py` opens a binary, and `scan.py` finds the containers in it.
"""
