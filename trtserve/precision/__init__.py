"""FP16 and INT8: choose each node's precision, calibrate, lower the result for a backend, and measure its error."""
