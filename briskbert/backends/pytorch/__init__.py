"""The PyTorch back end, for CPUs and GPUs."""
