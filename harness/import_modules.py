"""Import every module of nightrec, and resolve its lazy imports."""

import pkgutil
from importlib import import_module

PACKAGES = ("schemas", "recmodels", "tasks", "flows", "deployments")
EXTRAS = (
    "adbc_driver_postgresql.dbapi",
    "adbc_driver_sqlite.dbapi",
    "deltalake",
    "prefect_dask",
    "redis",
)


def import_modules():
    for package_name in PACKAGES:
        package = import_module(f"nightrec.{package_name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            imported = import_module(module.name)
            for name in list(vars(imported)):
                getattr(imported, name)  # Resolves a lazy import.
    for name in EXTRAS:
        import_module(name)


if __name__ == "__main__":
    import_modules()
