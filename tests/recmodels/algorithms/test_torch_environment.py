"""Tests of the defaults that `configure_torch_environment` sets, and of import side effects."""

import os
import subprocess
import sys

from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment

VARIABLES = ("GOMP_SPINCOUNT", "THP_MEM_ALLOC_ENABLE")


def test_defaults_apply_only_to_unset_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GOMP_SPINCOUNT": "7"})
    configure_torch_environment()
    assert os.environ == {"GOMP_SPINCOUNT": "7", "THP_MEM_ALLOC_ENABLE": "1"}


def test_import_has_no_side_effects():
    script = (
        "import os, sys; before = dict(os.environ); "
        "import nightrec.recmodels.algorithms.torch_environment; "
        "assert os.environ == before; assert 'torch' not in sys.modules"
    )
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
