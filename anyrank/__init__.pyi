from .api import load as load
from .api import train as train
from .api import verify as verify
from .run import Run as Run
from .trainers import CoupledLoss as CoupledLoss
from .trainers import LocalRule as LocalRule
from .trainers import Mean as Mean
from .trainers import Phase as Phase
from .trainers import Probe as Probe
from .trainers import Recipe as Recipe
from .trainers import RunError as RunError
from .trainers import Update as Update
from .trainers import UsageError as UsageError
from .trainers import rand as rand
from .trainers import randn as randn

__version__: str
