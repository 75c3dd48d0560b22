"""Python imports this when it starts. It sets the simulator up as soon as the program has imported torch."""

import importlib.util
import site
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


class AfterTorch:
    def find_spec(self, name, _path, _target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_torch_and_simulate(module):
            import_torch(module)
            simulate()

        spec.loader.exec_module = import_torch_and_simulate
        return spec


def simulate():
    """The package is imported by its path, so that the program does not find the other modules of tests/."""
    if "simulated_gpu" not in sys.modules:
        spec = importlib.util.spec_from_file_location("simulated_gpu", PACKAGE / "__init__.py")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from simulated_gpu import kernels, nccl

    kernels.install()
    nccl.install()


sys.meta_path.insert(0, AfterTorch())

# The simulator counts as an installed library. Otherwise anyrank would trace it, and blame it, as a user's code.
LIBRARIES = [*site.getsitepackages(), str(PACKAGE)]
site.getsitepackages = lambda _prefixes=None: LIBRARIES
