"""Slim a folder or a single library, whose files are replaced one by one."""
