"""`open` and ``pt2kit inspect``: what an archive holds, without reading its weights."""
