"""The PopART back end for Graphcore IPUs. docs/hardware.md says how far it has been tried."""
