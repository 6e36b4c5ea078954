"""An ``ExportedProgram`` to a model, and a checked program to an ``ExportedProgram``."""
