"""Per-sample dropout: making torch's random ops follow the samples, on any number of ranks."""
