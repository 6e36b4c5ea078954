"""`diff`: what changed between two archives."""
