"""`show`: where the bytes are, who can run them, and what to do next."""
