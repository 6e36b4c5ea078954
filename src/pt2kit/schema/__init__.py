"""Typed documents and inert values. Only the newest schema exists here."""
