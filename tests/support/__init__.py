"""Builders and readers for the tests. Those that judge wheelslim never import it."""
