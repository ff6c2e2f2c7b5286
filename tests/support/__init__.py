"""Builders and readers for the tests. They never import wheelslim, so that they can judge it."""
