"""Environment variables that torch reads at import time. This module does not import torch."""

import os

_DEFAULTS = {
    # The spin iterations of an idle OpenMP thread before it sleeps. With libgomp's much longer
    # default, two runs on one machine slow each other down many times over.
    "GOMP_SPINCOUNT": "3000",
    # Back large tensors with transparent huge pages, to avoid a page fault for each small page.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def configure_torch_environment() -> None:
    """Set the environment variables that speed up torch on a CPU, unless they are already set.

    Call this function at the start of a process, before torch is imported. The variables do not
    affect results, and are inherited by child processes.
    """
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
