"""`briskbert serve`: models behind HTTP, in the protocols that common clients speak."""
