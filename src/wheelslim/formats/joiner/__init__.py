"""Write and read joiners, the small libraries that assemble fatbins from add-ons at load time.

`split` moves slices out of a library's fatbins or HIP bundles, into data files called "packs". The
add-ons install the packs. Each pack has a "label" such as sm90 or sm90-part2. The host wheel keeps
the joiner. It also has an empty "stand-in" for each pack, which is loaded if the pack is absent.

Start with `writer.py`, which works in three steps. `parts.py` has cut the fatbins and bundles into
fragments, `arrangement.py` lays the fragments out, and `pack.py` writes the packs. `reader.py`
reads the result for `show` and `check`. The code that runs at load time is in `joiner.c`, and
`joiner.h` declares the table that this code reads.
"""
