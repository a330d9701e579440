"""Writers of nnet1, nnet3 and ONNX models."""
