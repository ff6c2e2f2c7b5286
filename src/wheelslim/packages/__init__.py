"""Where files come from and where they go: a `Source` and a `Destination` for each kind."""
