"""Calling models for their answers: recording them, checking them, and comparing two runs."""
