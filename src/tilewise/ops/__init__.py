"""Internal: what each op means, and Python's operators on traced values."""

import importlib
import pkgutil

from tilewise.ops import along, catalog, movement, reductions

for _package in (catalog, along, reductions, movement):
    for _module in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_module.name}")
