"""The `show` command: where an input's bytes are, which GPUs run it, and how to shrink it.

Start with `command.py`, which assembles the report. `advice.py` suggests wheelslim commands, and
`build_flags.py` and `build_targets.py` suggest changes to the build. `spare_members.py`,
`unreachable.py` and `same_code.py` find what the input may not need. `gaps.py` lists the fatbins
that some GPUs cannot run, and `sums.py` adds up the sizes of small files.
"""
