"""The options of all commands, whether they come from flags, a configuration file or the API.

Start reading at `table.py`, which lists every option with its help text. `values.py` parses and
validates a single value, and `model.py` has the dataclasses that hold the parsed values.
"""
