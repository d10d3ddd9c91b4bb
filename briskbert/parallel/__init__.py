"""Several processes as one job, over torch.distributed."""
