"""The reports that the commands return: frozen dataclasses whose fields are the keys of the JSON.

Each command's report is in the module named after the command. Start at `base.py` and
`verdicts.py`, which have the types that all the reports share. `phrases.py` words the
reasons why a GPU cannot run some code.

All sizes are in bytes. A member is a file of the input. `zipped` is a size inside the wheel, and
`installed` a size after unpacking. A slice is the code in a fatbin for one target, such as sm_90.
"""
