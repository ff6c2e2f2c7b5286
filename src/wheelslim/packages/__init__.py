"""Reading the files of an input, and packing the edited files into an output.

An input is a wheel, a folder such as an installed environment, or a single library. A `Source`
presents any of these as named files, called members. A `Destination` combines the edited libraries
with the other members. Start with `base.py`, which defines both, and `kinds.py`, which chooses the
right pair for a path. `wheel/` implements them for wheels, and `folder/` for files on disk.
"""
