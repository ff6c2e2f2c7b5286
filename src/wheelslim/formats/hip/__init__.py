"""AMD's device code, which HIP stores in Clang's offload bundles.

The only module, `bundle`, reads and writes such bundles.
"""
