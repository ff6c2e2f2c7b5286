"""The five commands: `repair`, `split`, `show`, `diff` and `check`.

Each command is one function that takes paths and options and returns a report. The CLI and the API
both call these functions. `repair` and `split` write files through `wheelslim.pipeline`, and the
other three only read. Start with `repair.py`, which is the shortest.
"""
