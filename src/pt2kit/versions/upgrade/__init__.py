"""From the JSON of any release to the newest schema."""
