"""From the newest schema to the JSON that an older release reads."""
