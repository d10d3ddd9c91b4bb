"""The mathematics of BERT and its heads."""
