"""Find the addresses that host code and data use without a relocation."""
