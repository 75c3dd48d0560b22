"""`python -m simulated_gpu COMMAND ...` runs a command, and all that it starts, on the simulated GPUs."""

import os
import sys

from .environment import simulator_variables, why_unavailable

if reason := why_unavailable():
    sys.exit(f"The simulated GPUs cannot run here: {reason}.")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | simulator_variables())
