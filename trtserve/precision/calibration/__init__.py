"""INT8 calibration: measure activation ranges on real data, and quantize the weights."""
