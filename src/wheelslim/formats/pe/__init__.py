"""Windows libraries and programs."""
