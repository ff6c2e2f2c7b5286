"""File formats. Bytes in, bytes out: nothing here knows of wheels, options or plans."""
