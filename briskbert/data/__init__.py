"""Text to tokens to examples to batches. Nothing here imports PyTorch."""
