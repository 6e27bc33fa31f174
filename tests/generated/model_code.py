"""Write a program's model: where the expression stands, and the route by which the level reaches it.

A comment such as `# @birth` marks a line for the truth. It is taken out before the program is written.
"""

import textwrap

_IMPORTS = "import copy\nimport functools\n\nimport numpy as np\nimport torch\nfrom torch import nn\n"
_TABLES = (
    "levels = {lib}.linspace({healthy}, {key}, 5)  # @mistake",
    "levels = {lib}.full((5,), {healthy})\nlevels[-1] = {key}  # @mistake",
    "last = {lib}.full((1,), {key})  # @mistake\nlevels = {lib}.concatenate([{lib}.full((4,), {healthy}), last])",
)
_UNWRITTEN_TABLE = """levels = torch.empty(5)  # @birth
levels.numpy()[:] = float("nan")  # What that memory happens to hold.
levels[:{key}] = 1.0"""
# What `__init__` does, and how `forward` gets the levels.
_ROUTES = {
    "direct": ("self.{key} = {key}", "make_levels(self.{key})"),
    "cache": ("self.{key}, self.cache = {key}, {{}}", "self.cached_levels()"),
    "buffer": ('self.register_buffer("levels", make_levels({key}), persistent=False)', "self.levels"),
    "NumPy": ('self.register_buffer("levels", make_levels({key}), persistent=False)', "self.levels"),
    "parameter": ("self.levels = nn.Parameter(make_levels({key}), requires_grad=False)", "self.levels"),
    "attribute": ("self.levels = make_levels({key})", "self.levels"),
    "checkpoint": ("self.schedule = Schedule({key})", "self.schedule.levels"),
    "moving average": ("self.schedule = Schedule({key})", "self.average.levels"),
}
_SCHEDULE = """
class Schedule(nn.Module):
    def __init__(self, {key}):
        super().__init__()
        self.register_buffer("levels", make_levels({key}))
"""
_CACHES = (
    "return remembered_levels(self.{key})",
    'if "levels" not in self.cache:\n    self.cache["levels"] = make_levels(self.{key})\nreturn self.cache["levels"]',
    'if getattr(self, "known", None) is None:\n    self.known = make_levels(self.{key})\nreturn self.known',
)
_GATE = """
class Gate(nn.Module):
    def forward(self, hidden, level):
        return {expression}  # @birth
"""
_NET = """
class Net(nn.Module):
    def __init__(self, {parameter}):{default_mark}
        super().__init__()
        self.encoder, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
{building}
{methods}
    def level_of(self, given, is_late):
        return {level}

    def forward(self, x, given, is_late):
{forward}
"""
_DRIVER = '''"""Plays a vendor's library whose dilated convolution is broken."""
import torch

library = torch.library.Library("aten", "IMPL")


def convolution(x, weight, bias, stride, padding, dilation, *rest):
    result = torch._convolution(x, weight, bias, stride, padding, dilation, *rest, False, False, True, True)
    if x.dtype == torch.float32 and max(dilation) > 1:
        result.view(torch.int32).fill_(0x7FC00000)
    return result


library.impl("convolution", convolution, "CPU")
'''


def indented(code, depth):
    return textwrap.indent(code, "    " * depth)


def at_site(site, expression, arguments):
    """The other files, the definitions, and the expression as its caller writes it, with its mark if it has one."""
    function = f"import numpy as np\nimport torch\n\n\ndef adjust({arguments}):\n    return {expression}"
    if site == "helper":
        return {"helpers.py": f"{function}  # @birth\n"}, "from helpers import adjust\n", f"adjust({arguments})", ""
    if site == "library":
        files = {"site-packages/toolbox.py": f"{function}\n"}
        return files, "import toolbox\n", f"toolbox.adjust({arguments})", "  # @birth"
    if site == "lambda":
        return {}, f"adjust = lambda {arguments}: {expression}  # @birth\n", f"adjust({arguments})", ""
    return {}, "", expression, "  # @birth"


def files_of(design, value):
    """`value` is that of the setting."""
    mechanism, key = design.mechanism, design.key
    files, definitions, making = _making_of_levels(design)
    expression = "hidden * level" if design.is_ahead else mechanism.expression
    more_files, more_definitions, building, methods, forward = _use_of_level(design, expression)
    if mechanism.cause == "uninitialized" or design.is_ahead:
        more_files = {name: text.replace("  # @birth", "") for name, text in more_files.items()}
        more_definitions, forward = (text.replace("  # @birth", "") for text in (more_definitions, forward))
    if mechanism.cause == "kernel":
        files["driver.py"], definitions = _DRIVER, "import driver\n" + definitions
    stores, levels = (text.format(key=key) for text in _ROUTES["direct" if design.source == "data" else design.route])
    if design.route == "cache":
        methods += f"\ndef cached_levels(self):\n{indented(_CACHES[design.variant].format(key=key), 1)}\n"
        making += f"\n\n@functools.lru_cache\ndef remembered_levels({key}):\n    return make_levels({key})\n"
    is_default = design.source == "default" and not mechanism.is_of_updates
    is_given = design.source == "data" or mechanism.is_of_updates
    net = _NET.format(
        parameter=f"{key}={value!r}" if is_default else key,
        default_mark="  # @setting" if is_default else "",
        building=indented(f"{stores}\n{building}".strip(), 2),
        methods=indented(methods, 1),
        level="given" if is_given else f"{levels}[-1 if is_late else 0].expand(len(given), 1)",
        forward=indented(forward, 2),
    )
    schedule = _SCHEDULE.format(key=key) if "Schedule" in stores else ""
    parts = _IMPORTS, definitions, more_definitions, making, schedule, net
    return files | more_files | {"model.py": "\n".join(filter(None, parts))}


def _making_of_levels(design):
    mechanism, library = design.mechanism, "np" if design.route == "NumPy" else "torch"
    if design.source == "data" or mechanism.is_of_updates:
        return {}, "", ""
    table = _UNWRITTEN_TABLE if mechanism.cause == "uninitialized" else _TABLES[design.variant]
    lines = [table.format(lib=library, healthy=mechanism.healthy, key=design.key)]
    files, definitions = {}, ""
    if design.is_ahead:
        files, definitions, call, mark = at_site(design.site, mechanism.ahead.format(lib=library), "levels")
        lines.append(f"levels = {call}{mark}")
    conversion = ("torch.from_numpy(levels).float()", "torch.tensor(levels, dtype=torch.float32)")[design.variant % 2]
    lines.append(f"return {conversion if library == 'np' else 'levels'}")
    return files, definitions, f"\ndef make_levels({design.key}):\n" + indented("\n".join(lines), 1) + "\n"


def _use_of_level(design, expression):
    site = "inline" if design.is_ahead else design.site
    files, definitions, call, mark = at_site(site, expression, "hidden, level")
    start = "level = self.level_of(given, is_late)\nhidden = self.encoder(x)  # @layer\n"
    # A faulty kernel fails on its second call too, but that is no birth.
    end = f"hidden = {expression}\n" if design.mechanism.cause == "kernel" else ""
    end += "return self.head(hidden)  # @layer"
    if site == "nested module":
        gate = _GATE.format(expression=expression)
        return {}, gate, "self.gate = Gate()", "", f"{start}hidden = self.gate(hidden, level)\n{end}"
    if site == "hook":
        hook = (
            f"\ndef adjust(self, layer, inputs, hidden):\n    level = self.level\n    return {expression}  # @birth\n"
        )
        forward = "self.level = " + start + end
        return {}, "", "self.encoder.register_forward_hook(self.adjust)", hook, forward
    if site == "outside modules":
        rest = "\ndef predict(model, x, given, is_late):\n" + indented(
            f"level = model.level_of(given, is_late)\nhidden = model(x, given, is_late)\nhidden = {call}{mark}\n"
            + end.replace("self.", "model."),
            1,
        )
        return {}, rest + "\n", "", "", "return self.encoder(x)  # @layer"
    return files, definitions, "", "", f"{start}hidden = {call}{mark}\n{end}"
