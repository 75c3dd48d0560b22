"""One rule makes any loss exact: split what treats each sample alone, and run the rest on every rank.

splitter.py      applies the rule to each batch of a recipe. Start here.
separability.py  finds out whether a whole function, such as the loss, treats each sample alone.
cues.py          notices, in every step, when that may have changed.
calls.py         splits the calls of modules, while the code around them runs on the whole batch.
call_probe.py    finds out whether one call of a module treats each sample alone.

A script under `anyrank run` has no calibration, so its calls also get reduction_probe.py and gradient_probe.py.
"""
