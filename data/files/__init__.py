"""Finding files: downloads, archives, folder layouts, the cache of decoded files, and files that cannot be used."""
