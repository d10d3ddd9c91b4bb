"""Tagging: entities in a text, or a tag for each word."""
