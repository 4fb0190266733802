"""Internal: the values that wait in a recorded run, and the kernels that compute them."""
