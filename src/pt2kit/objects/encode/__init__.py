"""Live objects to records. `objects.decode` has the inverse of each file."""
