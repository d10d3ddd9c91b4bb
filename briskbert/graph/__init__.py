"""The ONNX graph of a BertConfig, under PopART's tensor names: with fixed shapes for PopART, or dynamic for serving."""
