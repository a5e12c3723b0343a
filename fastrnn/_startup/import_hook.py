"""Acting on a module without being the one who pays for its import."""

import sys
from collections.abc import Callable
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        for finder in sys.meta_path if name == self.name else ():
            spec: Any = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None:
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda m, load=load: self.action(load(m) or m)
                return spec
        return None


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` on the module as soon as it is imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))
