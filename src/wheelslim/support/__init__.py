"""The lowest layer: general tools that every other package uses, the verifier included.

Start with `spans.py`, whose `Span` is how all code here reads files. `workers.py` runs tasks in
parallel, on threads or in the processes of `processes.py`. `workspace.py` bundles the workers, the
scratch folder and the cache for a command. The rest are small and independent: sizes, limits,
locks, wheel tags, and PyPI's rules for zip files. Nothing here may depend on a higher layer.
"""
