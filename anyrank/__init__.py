"""One run, any number of processes: a reference trainer on HuggingFace Accelerate."""

from pathlib import Path

import lazy_loader

__version__ = "0.1.0"

# In a clone, trainers/, models/ and data/ lie beside this package instead of inside it.
if not (Path(__file__).parent / "trainers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# The public names are listed in __init__.pyi. They load on first use, so the command line does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
