"""The work of the commands that do not train: convert, inspect, predict's input, and prepare's rows."""
