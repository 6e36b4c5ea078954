"""Text and pictures for the archives that `pt2kit.export` writes, without transformers."""
