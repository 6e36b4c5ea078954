"""FX to records. `fx.decode` has the inverse of each file."""
