"""The plan stage: decide what happens to each library and slice of an input. Nothing is written.

`planner.plan_or_refuse` turns an inventory and the user's options into a `Plan`. Start with
`model.py` for the data, and then read `planner.py`. `selection.py` chooses the slices that stay,
and `removals.py` the members that go. `refusals.py` and `warnings.py` tell the user when a plan
would not give what was asked for. `groups.py`, `detaching.py` and `pack_labels.py` plan a split.
"""
