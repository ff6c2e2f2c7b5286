"""What an edit must not change, and the proof of each."""
