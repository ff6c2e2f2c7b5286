"""Wheels: the zip, RECORD, names and metadata."""
