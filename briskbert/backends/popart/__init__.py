"""The PopART back end for Graphcore IPUs. It has not yet run on an IPU: see docs/ipus.md."""
