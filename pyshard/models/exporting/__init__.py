"""Exports a backbone as OpenVINO IR or ONNX, and checks it against torch before committing."""
