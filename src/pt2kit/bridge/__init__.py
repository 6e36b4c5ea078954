"""Checked models to and from torch's own objects. torch is imported here and below, not above."""
