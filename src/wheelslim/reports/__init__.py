"""The reports that the commands return: frozen dataclasses whose fields are the keys of the JSON.

Each command has a module of its own name. Start at `base.py` and `verdicts.py`, which have the
types that they share. `phrases.py` puts verdicts into words.

All sizes are in bytes. A member is a file of the input. `zipped` is a size inside the wheel, and
`installed` a size after unpacking. A slice is the code in a fatbin for one target, such as sm_90.
"""
