"""Records to live objects. `objects.encode` has the inverse of each file."""
