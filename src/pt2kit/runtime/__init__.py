"""Ways to run a checked program: in Python, in C++, compiled, or in torch's native runtime."""
