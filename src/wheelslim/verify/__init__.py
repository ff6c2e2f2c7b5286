"""Re-read a finished wheel with readers that the writer does not use, and prove it."""
