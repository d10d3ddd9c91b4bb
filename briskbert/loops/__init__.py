"""The loops. They know a `Session` and a `Task`, never a back end or a task by name."""
