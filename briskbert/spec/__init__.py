"""What a model and a run are, as plain data. Nothing here imports PyTorch."""
