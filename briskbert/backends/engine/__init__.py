"""The native inference engine for CPUs. Its forward pass is custom_ops/engine.cpp."""
