"""Building blocks for a zoo model's `predict` and `export`: finding inputs, and writing masks, tables and ONNX."""
