"""What a call may do, given how torch is running it and on which device."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeVar

import torch

from gcn_ext import checks
from gcn_ext.runtime import private

T = TypeVar("T")
Kernel = Literal["cpu", "gpu", "per_edge"]

# Other subclasses of `Tensor` expect to see each operation, and may lack the ones that kernels use.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
HAS_CUSTOM_OPS = torch.__version__ >= "2.11"  # code that an older torch compiles runs per edge
# Edges times features. It suits an H100, and the benchmark's `threshold` suite times both sides.
GPU_FUSES_FROM = 2**26


class Mode(NamedTuple):
    """`find_mode` gives it once for each call, to be passed down. By default, nothing is allowed.

    | how torch is running              | eager | readable | caches | also     |
    |-----------------------------------|-------|----------|--------|----------|
    | as usual                          | yes   | yes      | yes    |          |
    | `unchecked()`                     | yes   |          |        |          |
    | capturing a CUDA graph            | yes   |          |        | captured |
    | forward-mode differentiation      |       | yes      |        |          |
    | `torch.func`, or the meta device  |       |          |        |          |
    | `torch.export`, `torch.jit.trace` |       |          |        | traced   |
    | `torch.compile`                   |       |          |        | traced, compiled |
    """

    eager: bool = False  # tensors are plain memory, to write over and to hand to any kernel
    readable: bool = False  # Python may read a tensor's values, and branch on them
    caches: bool = False  # what this call prepares may be kept for later calls
    captured: bool = False  # kernels are recorded in a CUDA graph, and nothing is computed yet
    traced: bool = False  # operations are recorded for other tensors, so sizes may be symbolic
    compiled: bool = False  # the recording may hold our custom operators
    gpu: bool = False  # the host waits for each value that it reads, or `use_kernel` pretends so
    kernel: Kernel = "per_edge"  # whose sparse kernels may run: the CPU's, a GPU's, or none
    forced: bool = False  # `use_kernel` asks for fused kernels at any size
    ordered: bool = False  # a GPU must add in a fixed order, as deterministic mode asks

    def is_small_for_gpu(self, numbers: float, builtin_fuses: bool = False) -> bool:
        """Whether a GPU would spend less on messages of so many `numbers` than its host on sorting.

        Beside a built-in that makes no messages, ours must also stay small in memory.
        """
        limit = GPU_FUSES_FROM / 64 if builtin_fuses else GPU_FUSES_FROM
        return self.gpu and not self.forced and numbers < limit

    def is_tiny_for_gpu(self, numbers: float) -> bool:
        """Whether such messages take a GPU less time than its host needs to ask for any product.

        Then not even a graph that is sorted already would gain. The factor of 8 is an estimate: in
        training on an H100, such a graph gained nothing at a quarter of `GPU_FUSES_FROM`.
        """
        return self.is_small_for_gpu(8 * numbers)

    @functools.cache  # noqa: B019 (there are few modes)
    def unchecked(self) -> "Mode":
        """This mode for a call that reads no value, and so never waits for a GPU."""
        return self._replace(readable=False, caches=False, kernel="per_edge")

    def refuse_recording(self, what: str, fix: str) -> None:
        """Raise in a trace or a CUDA graph, which would keep this call's data as constants."""
        if self.traced:
            raise ValueError(f"{what} cannot be traced or exported. {fix}")
        self.refuse_capture(what, fix)

    def refuse_capture(self, what: str, fix: str) -> None:
        if self.captured:
            raise ValueError(f"{what} cannot be captured in a CUDA graph. {fix}")


_CPU = torch.device("cpu")
USUAL = Mode(eager=True, readable=True, caches=True, kernel="cpu")
_type_of = functools.cache(operator.attrgetter("type"))  # a device is slow to spell it out
_chosen_kernel: ContextVar[str] = ContextVar("gcn_ext_kernel", default="auto")


def find_mode(device: torch.device) -> Mode:
    """The mode of a call whose tensors are on `device`."""
    if private.is_compiling() or private.compiler_hook():
        compiled = HAS_CUSTOM_OPS and not (private.is_exporting() or private.is_transformed())
        return Mode(traced=True, compiled=compiled, gpu=device.type != "cpu")
    chosen, transformed = _chosen_kernel.get(), private.is_transformed()
    watched = private.count_dispatch_modes() or private.is_jit_tracing()
    if device == _CPU and chosen == "auto" and not (transformed or watched):
        return USUAL

    kind = _type_of(device)
    if kind != "cpu" and chosen == "auto" and (caller := private.context_of_backward()):
        chosen = caller.get(_chosen_kernel, chosen)  # for a checkpoint's second run
    traced, captured = bool(watched) and private.is_traced(), is_capturing(device)
    has_values = not traced and kind != "meta"
    eager = has_values and not transformed and (not watched or private.KNOWS_DISPATCH_MODES)
    readable = has_values and not captured and not private.is_in_torch_func()
    gpu = kind != "cpu" or chosen in ("framework", "gpu")
    fuses = eager and chosen != "per_edge" and kind in ("cpu", "cuda")
    # cuSPARSE adds in any order, and torch does not object. It does make a scatter deterministic.
    ordered = gpu and chosen != "framework" and torch.are_deterministic_algorithms_enabled()
    kernel: Kernel = ("gpu" if gpu else "cpu") if fuses and not ordered else "per_edge"
    caches, forced = eager and readable, chosen == "framework"
    return Mode(eager, readable, caches, captured, traced, False, gpu, kernel, forced, ordered)


def is_capturing(device: torch.device) -> bool:
    return _type_of(device) == "cuda" and torch.cuda.is_current_stream_capturing()


def sizes_satisfy(condition: bool) -> bool:
    """A comparison of sizes in compiled code. It is false if those depend on a tensor's values."""
    from torch.fx.experimental import symbolic_shapes  # which is slow to import

    return symbolic_shapes.guard_or_false(condition)


def outside_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run eagerly even if its caller is being compiled. It must find its own mode."""
    inside = private.is_compiling() or private.compiler_hook()
    return torch.compiler.disable(function) if inside else function


@contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Choose how the products that this thread asks for inside a `with` block are computed.

    Their backward passes follow. A checkpoint runs its forward pass again, so call `backward` on
    it inside the block.

    Args:
        name: `"auto"` is the tuned kernel on the CPU, and on a GPU goes by the graph's size.
            `"framework"` is always that fused kernel: PyG's `spmm`, DGL's `gspmm`, or outside our
            layers torch's CSR product. `"gpu"` chooses as `"auto"` does on a GPU, on any device.
            `"per_edge"` is plain message passing.
    """
    checks.choice("name", name, ("auto", "framework", "gpu", "per_edge"))
    token = _chosen_kernel.set(name)
    try:
        yield
    finally:
        _chosen_kernel.reset(token)
