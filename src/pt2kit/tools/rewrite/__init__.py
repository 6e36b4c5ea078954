"""`convert`, `merge` and `set_extra`: the tools that write an archive again."""
