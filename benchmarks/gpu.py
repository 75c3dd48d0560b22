"""`make bench-gpu`: the spiking net, the uVAE and a transformer on one GPU, beside their peers.

It goes on past failures, and writes one file to attach to a bug report. Needs the extra `benchmarks`.
"""

import sys
from functools import partial

import segmentation
import spiking
import users_models
from table import make_parser, write_table
from timing import DEVICE, prepare_process

PARTS = {
    "snn": spiking.short_recordings,
    "snn-long": spiking.long_recordings,
    "uvae": segmentation.measure,
    "transformer": users_models.transformer,
    "compiled": users_models.compiled_transformer,
}


def main() -> int:
    parser = make_parser(__doc__, "gpu", PARTS)
    parser.add_argument("--rehearse", action="store_true", help="Run even without a GPU, to try the benchmarks' code.")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.rehearse:
        print("torch sees no GPU, so nothing was measured. --rehearse runs the same on the CPU.")
        return 2
    setup = prepare_process(options)
    parts = {name: partial(PARTS[name], setup) for name in options.only}
    return write_table(options.out, ["work", "anyrank", "beside", "takes", "ratio"], parts)


if __name__ == "__main__":
    sys.exit(main())
