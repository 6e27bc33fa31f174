"""Replace functions and classes of other packages, under every name that a module has for them."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from whynan.support.import_hooks import when_imported

# Called in place of the original, which it is given first.
Replacement = Callable[..., Any]
_ABSENT = object()


class Hook(NamedTuple):
    """`name` may be dotted. A name that this release of the module lacks is passed over."""

    module: str
    name: str
    replacement: Replacement


class _Disguise:
    """A hook that passes for the function that it replaces. Like a built-in, it binds to no instance."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call
        self.__module__, self.__doc__ = getattr(original, "__module__", ""), original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    # `shutil` asks whether a function is in sets such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__qualname__)


class _ClassDisguise(abc.ABCMeta):
    """The same for a class. The hook is a class too, since `ABC.register` and type annotations take nothing else."""

    _original: type
    _call: Callable[..., Any]

    @classmethod
    def of(cls, original: type, call: Callable[..., Any]) -> Any:
        names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
        return cls(original.__name__, (), names | {"_original": original, "_call": staticmethod(call)})

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        """A class that is derived from a hook gets the original for its base."""
        if not bases:
            return super().__new__(cls, name, bases, namespace)
        originals = tuple(base._original if isinstance(base, _ClassDisguise) else base for base in bases)
        return type(name, originals, namespace, **options)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._call(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._original, name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls._original)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or issubclass(kind, cls._original)


class Hooks:
    """Hooks that are in place. They act only while `applies()` is true, and never after `remove`."""

    def __init__(self, applies: Callable[[], bool]) -> None:
        self.applies = applies
        self._is_removed = False
        self._undo: list[Callable[[], object]] = []
        # Each original with its hook, by the id of the original.
        self._pairs: dict[int, tuple[Any, Any]] = {}
        # The ids of the modules in which no name was bound to a hook. They need no search afterwards.
        self._untouched: set[int] | None = None

    def install(self, hooks: Iterable[Hook]) -> None:
        """Those for a module that is not loaded wait for its import."""
        waiting: dict[str, list[Hook]] = {}
        loaded: list[Hook] = []
        for hook in hooks:
            if sys.modules.get(hook.module) is None:
                waiting.setdefault(hook.module, []).append(hook)
            else:
                loaded.append(hook)
        self._put_in_place(loaded)
        for module, own in waiting.items():
            self._undo.append(when_imported(module, functools.partial(self._put_in_place, own)))

    def remove(self) -> None:
        self._is_removed = True
        while self._undo:
            self._undo.pop()()
        originals = {id(hook): original for original, hook in self._pairs.values()}
        _rebind(originals, [module for module in _modules() if id(module) not in (self._untouched or ())])
        self._pairs.clear()

    def switched(self, original: Any, replacement: Replacement) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_removed or not self.applies():
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        return call

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # Someone has wrapped the hook since, and it passes their calls on.
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self._undo.append(undo)

    def _put_in_place(self, hooks: list[Hook]) -> None:
        fresh = {}
        for module, dotted, replacement in hooks:
            *path, name = dotted.split(".")
            # TypeError: an extension's class that takes no new attribute.
            with contextlib.suppress(AttributeError, TypeError):
                owner = functools.reduce(getattr, path, sys.modules[module])
                original = getattr(owner, name)
                if id(original) in self._pairs:
                    continue
                call = self.switched(original, replacement)
                hook: Any = (_ClassDisguise.of if isinstance(original, type) else _Disguise)(original, call)
                if isinstance(owner, type):
                    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
                    hook = functools.update_wrapper(call, original)
                    self.set_attribute(owner, name, staticmethod(hook) if is_static else hook)
                self._pairs[id(original)] = original, hook
                fresh[id(original)] = hook
        if fresh:
            untouched = _rebind(fresh, _modules())
            self._untouched = untouched if self._untouched is None else self._untouched & untouched


def _modules() -> list[ModuleType]:
    return [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]


def _rebind(replacements: dict[int, Any], modules: list[ModuleType]) -> set[int]:
    """Since `from os import remove` makes a name of its own. Returns the ids of the modules that had none."""
    untouched = set()
    for module in modules if replacements else ():
        # Not `vars`, which would make a lazy module load itself.
        namespace = object.__getattribute__(module, "__dict__")
        values = list(namespace.values())
        # A process has thousands of modules, and nearly all can be passed over without a loop in Python.
        if replacements.keys().isdisjoint(map(id, values)) and MethodType not in set(map(type, values)):
            untouched.add(id(module))
            continue
        for name, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
            elif type(value) is MethodType and id(value.__func__) in replacements:
                namespace[name] = MethodType(replacements[id(value.__func__)], value.__self__)
    return untouched
