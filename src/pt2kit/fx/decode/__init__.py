"""Records to FX. `fx.encode` has the inverse of each file."""
