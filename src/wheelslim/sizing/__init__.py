"""Estimates of size, and the search for options that make a wheel fit a size limit.

Start with `measure.py`, which estimates what each slice of GPU code costs, and predicts the size
that a plan would give. `breakdown.py` turns those estimates into the tables of `show`, and
`savings.py` attributes what a repair saved to its steps. `fit.py` implements --max-size, with the
help of `effort.py`, `host_size.py` and `target_search.py`.
"""
