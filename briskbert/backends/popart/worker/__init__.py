"""What runs under the Poplar SDK's Python 3.8. It may import only numpy, popart and its own files."""
