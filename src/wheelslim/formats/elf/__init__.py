"""ELF libraries, programs and objects."""
