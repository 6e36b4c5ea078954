"""AOTInductor builds as inert records. Nothing here loads code or reads tensor data."""
