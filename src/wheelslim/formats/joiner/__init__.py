"""Write and read joiners, the small libraries that assemble fatbins from add-ons at load time.

A split moves the slices of a host library's containers (fatbins or HIP bundles) into "packs", data
files that the add-ons install. Each pack has a "label" such as sm90 or sm90-part2. The host wheel
keeps the joiner, and an empty "stand-in" for each pack, which is loaded if the pack is absent.

Start with `writer.py`. It takes containers that `parts.py` has cut into fragments, lays them out
with `arrangement.py`, and writes the packs with `pack.py`. `reader.py` reads the result for `show`
and `check`. The code that runs at load time is in `joiner.c`, and `joiner.h` describes its table.
"""
