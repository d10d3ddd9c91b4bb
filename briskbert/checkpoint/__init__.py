"""Our checkpoints, which are Hugging Face folders, and an adapter for each foreign format."""
