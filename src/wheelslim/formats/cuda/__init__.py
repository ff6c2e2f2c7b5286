"""NVIDIA's fatbins, and the cubins and PTX in them.

A fatbin holds slices, each of which is the code for one target. Start with `fatbin`, which reads
and writes a whole fatbin. `slices` parses the header of each slice, `cubin` reads and strips
cubins, `ptx` strips PTX, and `recode` chooses how a slice is compressed. `tile` handles the output
of nvcc --enable-tile, and `twins` finds cubins that hold the same code. docs/formats.md describes
the bytes.
"""
