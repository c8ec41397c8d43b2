"""How far a bundle's concepts can be trusted, measured from its ONNX file and labelled data."""
