"""What a runtime is to do for a checked program: its steps, its wiring and its input checks."""
