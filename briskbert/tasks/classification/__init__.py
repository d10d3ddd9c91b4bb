"""Classification and regression over one or two texts: GLUE, and a user's own table."""
