"""The build stage: carry out a plan, and produce the files that are then verified and published.

Start with `growth.make_output`, which builds one output and undoes any edit that makes it larger.
It calls the `Builder` in `builder.py`, which compresses the kept slices (`encoder.py`) and writes
the edited libraries (`rewrite.py`). `model.py` has the data that goes in and comes out.
"""
