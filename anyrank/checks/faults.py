"""What `check` says of each device fault: what would happen, and the fix."""

import torch

from anyrank.trainers.locations import SourceLocation

from .findings import Finding

SAME_DEVICE = '"Expected all tensors to be on the same device"'
FOLLOW_THE_INPUT = (
    "Name no device: take it from a tensor at hand, as in device=x.device. The loop moves model and batch."
)
REGISTER = "Register it with self.register_buffer(name, tensor), or as nn.Parameter if it should learn."


class Faults:
    """Keeps the most severe finding of each kind on each line."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, SourceLocation | None], Finding] = {}

    def add(self, finding: Finding) -> None:
        key = (finding.kind, finding.location)
        known = self._findings.get(key)
        if known is None or (finding.is_error and not known.is_error):
            self._findings[key] = finding

    def all(self) -> list[Finding]:
        return list(self._findings.values())

    def errors(self) -> list[Finding]:
        return [finding for finding in self.all() if finding.is_error]

    def hard_coded(self, location: SourceLocation | None, device: torch.device) -> None:
        problem = (
            f"Every process would use {device}, whichever GPU is its own. That GPU fills up, and the other "
            f"processes fail with {SAME_DEVICE}."
        )
        self.add(Finding("hard-coded device", location, problem, FOLLOW_THE_INPUT))

    def loaded_onto(self, location: SourceLocation | None, device: torch.device) -> None:
        problem = (
            f"Every process would load this file onto {device}, whichever GPU is its own. That GPU fills up, and a "
            'machine without it fails with "Attempting to deserialize object on a CUDA device".'
        )
        fix = 'Pass map_location="cpu". Without it, torch.load puts each tensor on the device it was saved from.'
        self.add(Finding("hard-coded device", location, problem, fix))

    def collective(self, location: SourceLocation) -> None:
        problem = (
            "This calls torch.distributed itself. One process has no process group. On several, a collective sees "
            "only one micro-batch of each rank, counts padding samples, and may carry no gradient."
        )
        fix = (
            "Remove it: the loop already sums losses, metrics and gradients over the ranks. For a loss that needs "
            "the whole batch, use anyrank.CoupledLoss, whose `combine` gets the rows of all ranks."
        )
        self.add(Finding("collective", location, problem, fix))

    def needs_process_group(self, location: SourceLocation | None) -> None:
        problem = 'On one process this fails with "Default process group has not been initialized".'
        fix = "Remove it. A recipe needs to know neither its rank nor the number of processes."
        self.add(Finding("process group", location, problem, fix))

    def bare_cuda(self, location: SourceLocation | None) -> None:
        problem = '"cuda" follows each process\'s GPU, but fails or is left behind when the model runs on CPU.'
        self.add(Finding("named device", location, problem, FOLLOW_THE_INPUT, is_error=False))

    def global_default(self, location: SourceLocation | None) -> None:
        problem = (
            'A GPU as the global default also reaches datasets and samplers. Workers fail with "Cannot '
            're-initialize CUDA in forked subprocess", and pinning with "cannot pin ... only dense CPU tensors".'
        )
        self.add(Finding("global default", location, problem, f"Delete this line. {FOLLOW_THE_INPUT}"))

    def loads_on_gpu(self, location: SourceLocation | None) -> None:
        problem = (
            'The dataset or its collate works on a GPU. Workers fail with "Cannot re-initialize CUDA in forked '
            'subprocess", and pinning with "cannot pin ... only dense CPU tensors".'
        )
        fix = "Return CPU tensors. Move work that needs a GPU to the recipe's `augment`, which gets the batch there."
        self.add(Finding("data on a GPU", location, problem, fix))

    def left_on_cpu(self, origin: SourceLocation | None, attribute: str | None, use: SourceLocation | None) -> None:
        where = f" at {use}" if use and use != origin else ""
        meets = f"meets one on the GPU{where}, which fails with {SAME_DEVICE}."
        if attribute:
            problem = f"{attribute} is a plain attribute, so model.to() leaves its tensor on the CPU. It {meets}"
            self.add(Finding("plain attribute", origin or use, problem, REGISTER))
        else:
            fix = "Make it where the input is: device=x.device, x.new_zeros(...) or torch.zeros_like(x)."
            self.add(Finding("made on the CPU", origin or use, f"A tensor made here is on the CPU. It {meets}", fix))

    def unused_attribute(self, location: SourceLocation, attribute: str) -> None:
        problem = (
            f"{attribute} is a plain attribute, so model.to() leaves its tensor on the CPU. Training never uses it."
        )
        self.add(Finding("plain attribute", location, problem, REGISTER, is_error=False))

    def pinned_attribute(self, location: SourceLocation | None, attribute: str) -> None:
        problem = (
            f"{attribute} is a plain attribute, so it stays on the GPU where it was built while model.to() moves "
            f"the rest. On another device that fails with {SAME_DEVICE}."
        )
        self.add(Finding("plain attribute", location, problem, f"Build it without a device. {REGISTER}"))

    def unregistered(self, location: SourceLocation | None, attribute: str) -> None:
        problem = (
            f"{attribute} holds modules or parameters that the model does not know of. They are never moved, "
            f"trained, synced or saved, and on a GPU they fail with {SAME_DEVICE}."
        )
        self.add(Finding("unregistered", location, problem, "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."))

    def sharded_by_rank(self, location: SourceLocation | None) -> None:
        problem = "A stream or sampler asks for the number of processes. If it splits by rank, training refuses it."
        self.add(Finding("sharding", location, problem, "Yield all samples on every rank. The loop shares them out."))

    def needs_cpu(self, location: SourceLocation | None, error: str) -> None:
        self.add(Finding("needs the CPU", location, f'On a GPU this fails with "{error}".', "Call .cpu() on it first."))

    def bce_under_autocast(self, location: SourceLocation | None) -> None:
        problem = (
            'With --precision bf16 or fp16 this fails with "binary_cross_entropy and torch.nn.BCELoss are unsafe '
            'to autocast", and a saturated sigmoid loses its gradient.'
        )
        fix = "Drop the sigmoid, and use F.binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss."
        self.add(Finding("BCELoss", location, problem, fix))

    def implicitly_keyed_draw(self, location: SourceLocation | None) -> None:
        problem = (
            "This draw is not keyed by sample. anyrank keys it for you; in any other loop it depends on the ranks."
        )
        fix = "To make that explicit, take `keys` and use anyrank.rand or anyrank.randn."
        self.add(Finding("randomness", location, problem, fix, is_error=False))
