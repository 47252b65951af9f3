"""What `explain` returns."""

from dataclasses import dataclass, field

from accel_detr.engine import fusion


@dataclass(frozen=True, repr=False)
class Explanation:
    """A report of what is optimized in a model, what is not, and why. Print it, or read its fields."""

    model: str
    family: str
    device: str
    #: None for a model that is not optimized.
    backend: str | None = None
    backend_reason: str = ""
    mode: str = "eager"
    precision: str = "fp32"
    convolutions: fusion.Census | None = None
    #: How many graphs are held right now, and how often they have been replayed.
    graphs: int = 0
    replays: int = 0
    #: Kind of module -> how many were replaced.
    replaced: dict[str, int] = field(default_factory=dict)
    #: Part of the model -> why it is still stock.
    not_replaced: dict[str, str] = field(default_factory=dict)
    #: Option -> why it was not applied.
    declined: dict[str, str] = field(default_factory=dict)
    #: Fast paths that the backend lacks on this machine.
    limitations: list[str] = field(default_factory=list)
    #: Property of the inference forward -> whether it holds for this family.
    guarantees: dict[str, bool] = field(default_factory=dict)
    #: What kept the latest call from the fast paths of inference, such as gradients being on.
    obstacle: str | None = None
    #: Whose kernels convolutions and linear layers run on, where that depends on the machine.
    kernels: str | None = None
    #: Why the latest call was not replayed from a graph.
    no_graph: str | None = None
    #: The operators that the latest graph on a CPU leaves to torch, and how often it calls each.
    torch_calls: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        title = f"{self.model} ({self.family}) on {self.device}"
        if self.backend is None:
            return f"{title}: not optimized"
        sections = {
            "backend": [f"{self.backend} ({self.backend_reason})"],
            "mode": [self.mode + (f" ({self.graphs} held, {self.replays} replays)" if self.graphs else "")],
            "torch calls": [", ".join(f"{name} ({n})" for name, n in self.torch_calls.items())]
            if self.torch_calls
            else [],
            "no graph": [self.no_graph] if self.no_graph else [],
            "precision": [self.precision],
            "kernels": [self.kernels] if self.kernels else [],
            "replaced": [*self._convolution_lines(), *(f"{kind}: {count}" for kind, count in self.replaced.items())],
            "not replaced": [f"{part}: {reason}" for part, reason in self.not_replaced.items()],
            "inference": [f"{name}: {'yes' if holds else 'no'}" for name, holds in self.guarantees.items()],
            "not applied": [f"{option}: {reason}" for option, reason in self.declined.items()],
            "limitations": self.limitations,
            "latest call": [f"ran unfused, because {self.obstacle}"] if self.obstacle else [],
        }
        rows = (
            f"  {heading if index == 0 else '':<14}{line}"
            for heading, lines in sections.items()
            for index, line in enumerate(lines)
        )
        return "\n".join([title, *rows])

    def _convolution_lines(self) -> list[str]:
        count = self.convolutions
        if count is None or not count.fused:
            return []
        return [
            f"fused convolutions, in eval mode with gradients off: {count.fused} ({count.folded_norms} norms, "
            f"{count.residuals} residuals, {count.activations} activations, {count.merged_branches} merged branches)"
        ]
