"""How well device code serves a GPU, and whether that got worse."""
