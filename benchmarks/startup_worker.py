"""Import torch, and say when torch's own code began and ended. whynan arms later, inside the same statement."""

import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

moments = []


class TimedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        moments.append(time.monotonic())
        super().exec_module(module)
        moments.append(time.monotonic())


class TimedFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is not None and spec.origin is not None:
            spec.loader = TimedLoader(name, spec.origin)
        return spec


if __name__ == "__main__":
    sys.meta_path.insert(sys.meta_path.index(PathFinder), TimedFinder())
    __import__("torch")
    print(*moments, time.monotonic())
