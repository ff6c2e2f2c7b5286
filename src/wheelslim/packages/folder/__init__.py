"""Installed files: a folder, or one library by itself."""
