"""Ways to run a checked program: directly in Python, compiled, or in torch's native runtime."""
