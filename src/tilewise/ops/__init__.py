"""Internal: what each op means, and Python's operators on traced values."""

import importlib
import pkgutil

from tilewise.ops import catalog

for _module in pkgutil.iter_modules(catalog.__path__):
    importlib.import_module(f"{catalog.__name__}.{_module.name}")
