"""`verify`: every check that needs no torch."""
