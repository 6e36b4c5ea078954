"""Every rule that depends on a torch release or on a format version."""
