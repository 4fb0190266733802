"""Ops along axes: reductions, softmax and the norms. Each is a composition around folds."""
