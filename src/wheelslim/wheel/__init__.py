"""The wheel as a file: zip, RECORD, names, variants and the rules of PyPI."""
