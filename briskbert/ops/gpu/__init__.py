"""The operations on a GPU: `kernels.py` on Triton, and `flash.py` where Triton does not run."""
