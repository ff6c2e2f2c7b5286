"""Plan: decide what happens to each slice. Nothing here writes a file."""
