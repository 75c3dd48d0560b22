"""Decoders, one for each kind of file: images, masks, arrays, event recordings, volumes and tables."""
