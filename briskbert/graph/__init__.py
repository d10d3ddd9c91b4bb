"""ONNX graphs: the operations of the encoder as nodes, and the graph for serving."""
