"""What can be done with an archive without torch. These return data and print nothing."""
