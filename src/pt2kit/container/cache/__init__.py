"""Whole files in the caller's ``cache_dir``, each under its SHA-256."""
