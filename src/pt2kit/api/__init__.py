"""The public functions. They are thin, and `pt2kit` imports each module on first use."""
