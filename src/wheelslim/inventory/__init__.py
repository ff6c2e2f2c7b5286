"""Read: the members of an input, its libraries, and the device code in them."""
