"""The one Accelerate loop, and everything that knows about ranks, devices and run folders.

Start with `steps.py`, which has the training step, and `trainer.py`, which has the loop around it.

The names listed in `__init__.pyi` serve the `anyrank` package and are not public. They load on first use, so that
reading options and starting processes do not have to wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
