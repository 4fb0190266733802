"""Changes that leave a model's results in float as they are, and spare it noise once quantized."""
