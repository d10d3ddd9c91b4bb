"""The mathematics of the encoder and its heads."""
