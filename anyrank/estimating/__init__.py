"""`anyrank estimate-memory`: the real loop takes a few steps on tensors that have shapes but take no memory."""
