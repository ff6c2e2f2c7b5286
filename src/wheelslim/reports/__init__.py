"""The reports. Each is a dataclass whose field names are the keys of its JSON."""
