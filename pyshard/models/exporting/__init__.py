"""A backbone as OpenVINO IR or ONNX: converted, checked against torch, then put in place."""
