"""The model's operations. `plain.Ops` defines them in PyTorch; `native.NativeOps` runs the same ones in C++."""
