"""The joiner, a device library that puts containers together at load time, and its packs."""
