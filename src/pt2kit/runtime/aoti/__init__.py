"""AOTInductor builds: torch compiles and runs the code, and all around that is here."""
