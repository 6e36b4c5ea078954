"""Marks for what a system cannot do."""

import os
import tempfile

import pytest


def _makes_symlinks():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink("target", link := os.path.join(folder, "link"))
        except OSError:
            return False
        return os.path.islink(link)  # Wine reports success, and makes nothing.


needs_symlinks = pytest.mark.skipif(
    not _makes_symlinks(), reason="Wine makes no symlinks, and Windows only with a privilege"
)
