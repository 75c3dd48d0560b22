"""`anyrank check`: pretend GPUs, on which the device faults of a script or a recipe show without any real GPU."""
