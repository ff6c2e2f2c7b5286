"""The read stage: find the libraries of an input, and the GPU code in them.

`reader.read_inventory` reads a wheel, a folder or a single library once, and returns an
`Inventory`, which all later stages work from. Start with `inventory.py` and `library.py` for the
data, and then read `reader.py`.

A *member* is a file of the input. A *container* is a CUDA fatbin or a HIP bundle. A *slice* is a
container's code for one target, such as sm_90 or compute_80.
"""
