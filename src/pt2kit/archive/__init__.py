"""The three layouts behind one reader and one writer."""
