"""Clang's offload bundles, which hold AMD's device code."""
