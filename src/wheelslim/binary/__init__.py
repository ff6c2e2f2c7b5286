"""Host libraries, ELF and PE: where things lie in them, and edits of their layout."""
