"""Ways to run a checked program: in Python, in C++ or compiled."""
