"""The thread budget and the device that a model runs on."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from joblib import cpu_count


class Compute:
    """A thread budget and a device, which every model takes as `compute=`.

    These options select the hardware for a model. Neither option is a hyperparameter.

    Args:
        threads: The maximum number of CPU threads. None uses every core that the process's CPU
            affinity and container quota allow.
        device: The device on which torch models train: `"cpu"`, a CUDA device such as `"cuda"` or
            `"cuda:1"`, or `"auto"` for a usable CUDA device, or else the CPU. A model's `fit`
            raises `ConfigError` if the named CUDA device is unusable. SLIM and all scoring run on
            the CPU.

    Attributes:
        threads: The resolved thread count.
        device: The device name, as given.

    Examples:
        >>> DualGCN(compute=Compute(threads=4, device="cuda")).fit(x)
    """

    def __init__(self, threads: int | None = None, device: str = "auto") -> None:
        self.threads = threads or cpu_count()
        self.device = device

    def map[Result](self, function: Callable[[Any], Result], parts: Iterable[Any]) -> list[Result]:
        """Apply `function` to each element of `parts`, on up to `threads` threads.

        Args:
            function: A function of one argument. Calls run in parallel only while `function`
                releases the interpreter lock, as kernels do.
            parts: The argument of each call.

        Returns:
            The results, in the order of `parts`.
        """
        return list(self.map_lazily(function, parts, buffer_size=None))

    def map_lazily[Result](
        self, function: Callable[[Any], Result], parts: Iterable[Any], buffer_size: int | None
    ) -> Iterator[Result]:
        """Yield the results of `map` in order, while later ones are computed.

        Args:
            function: A function of one argument.
            parts: The argument of each call.
            buffer_size: How many results may be computed ahead of the consumer. None is no limit.
        """
        parts = list(parts)
        if self.threads == 1 or len(parts) < 2:
            yield from (function(part) for part in parts)
            return
        # Each call runs in a copy of the caller's context, in which Prefect keeps the current run.
        context = copy_context()
        with ThreadPoolExecutor(self.threads) as pool:
            yield from pool.map(
                lambda part: context.copy().run(function, part), parts, buffersize=buffer_size
            )


def split_into_slices(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of `size` elements. The last may be shorter."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
