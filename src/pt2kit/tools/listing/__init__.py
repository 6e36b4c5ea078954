"""A program as steps and as text. Fingerprints, `inspect`, `diff` and `draw` start here."""
