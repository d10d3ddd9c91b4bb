"""A reader for each format of user file."""
