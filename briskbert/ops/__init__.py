"""The model's operations. `plain.Ops` defines them in PyTorch; `native.CpuOps` runs the same ones in C++."""
