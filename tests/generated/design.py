"""Cross a mechanism with independent ways of packaging it."""

import random
from dataclasses import dataclass, replace

from generated.mechanisms import MECHANISMS, Mechanism

SETTINGS = ("literal", "default", "flag", "configuration file")
_FIRST_DRAWN = {
    "site": ("inline", "outside modules", "helper", "nested module", "hook", "lambda", "library"),
    "route": ("direct", "buffer", "parameter", "attribute", "NumPy", "cache", "moving average", "checkpoint"),
    # Whether the expression runs where the model uses the level, or earlier, so that the bad value takes the route.
    "born": ("at its use", "ahead"),
    "source": (*SETTINGS, "data", "checkpoint"),
    "data": ("tensors", "files", "native files", "dicts", "workers", "subset of concat", "iterable", "generator"),
    "loop": ("plain", "accumulation", "scaler", "two optimizers", "by hand", "Lightning", "Trainer", "Accelerate"),
    "age": ("first step", "early", "long untaped", "resumed", "evaluation"),
}
# What else the program does, with no part in the fault. It is drawn last, so a new value leaves a seed's others alone.
BESIDE = (
    "nothing",
    "validation",
    "second loader",
    "carried state",
    "reordering collate",
    "target network",
    "NumPy mask",
)
AXES = {**_FIRST_DRAWN, "beside": BESIDE}
_WITHOUT_LOADER = ("tensors", "generator")
_IN_STATE_DICT = ("parameter", "moving average", "checkpoint")


@dataclass(frozen=True)
class Design:
    seed: int
    mechanism: Mechanism
    site: str
    route: str
    born: str
    source: str
    data: str
    loop: str
    age: str
    batch_size: int
    # The updates before the fault: those of an earlier run, and those of this one.
    resumed_at: int
    updates: int
    # Of the bad item, in its batch and among the step's batches.
    position: int
    micro_batch: int
    key: str
    variant: int
    beside: str = "nothing"

    @property
    def by_axis(self):
        return {"mechanism": self.mechanism.name, **{axis: getattr(self, axis) for axis in AXES}}

    @property
    def is_ahead(self):
        return self.born == "ahead"

    @property
    def has_setting(self):
        return self.source in SETTINGS

    @property
    def micro_batches(self):
        return 2 if self.loop == "accumulation" else 1

    @property
    def position_in_batch(self):
        """Of the bad item, as the model gets it. A ragged batch never gets that far."""
        is_reversed = self.beside == "reordering collate" and self.mechanism.cause != "ragged-batch"
        return self.batch_size - 1 - self.position if is_reversed else self.position

    @property
    def can_show_in_validation(self):
        """Weights that an update has spoiled meet that first."""
        return self.beside == "validation" and self.mechanism.cause == "divergence"

    @property
    def iteration(self):
        return self.resumed_at + self.updates

    @property
    def last_step(self):
        """A scaler needs some steps to give up, and a divergence some to overflow."""
        return self.iteration + (0 if self.age == "evaluation" else 12)


def draw(seed):
    """The mechanisms take turns, so that any run of seeds has them all."""
    chance, mechanism = random.Random(seed), MECHANISMS[seed % len(MECHANISMS)]
    source_kind = chance.choice(mechanism.sources)
    is_ahead = bool(mechanism.ahead) and source_kind != "checkpoint" and chance.random() < 0.6
    while True:
        chosen = {axis: chance.choice(values) for axis, values in _FIRST_DRAWN.items()}
        chosen["source"] = chance.choice(SETTINGS) if source_kind == "setting" else source_kind
        chosen["born"] = "ahead" if is_ahead else "at its use"
        updates = {"first step": 0, "long untaped": chance.randrange(14, 20)}.get(chosen["age"], chance.randrange(2, 9))
        size = chance.choice((3, 4, 6))
        design = Design(
            seed,
            mechanism,
            **chosen,
            batch_size=size,
            resumed_at=chance.randrange(5, 12) if chosen["age"] == "resumed" else 0,
            updates=updates + 30 * mechanism.is_spike,
            position=chance.randrange(size),
            micro_batch=chance.randrange(2) if chosen["loop"] == "accumulation" else 0,
            key=chance.choice(("final_level", "floor", "tau", "end_value", "strength")),
            variant=chance.randrange(3),
        )
        if not any(_conflicts(design)):
            has_collate = design.data not in _WITHOUT_LOADER
            possible = [value for value in BESIDE if has_collate or value != "reordering collate"]
            return replace(design, beside=chance.choice(possible))


def _conflicts(design):
    """Each is true of a program that cannot be written, or that has no fault by the contract."""
    mechanism, route, loop, age = design.mechanism, design.route, design.loop, design.age
    needs_training = mechanism.phase == "backward" or mechanism.is_spike or mechanism.is_of_updates
    yield needs_training and age == "evaluation"
    yield mechanism.is_spike and age == "first step"
    yield mechanism.is_of_updates and (route != "direct" or loop in ("scaler", "by hand"))
    yield mechanism.name == "high rate" and age != "first step"
    yield mechanism.name == "rising schedule" and age == "first step"
    yield mechanism.cause == "uninitialized" and route in ("NumPy", "direct")
    yield mechanism.cause == "ragged-batch" and design.data in _WITHOUT_LOADER
    yield design.is_ahead and design.site in ("outside modules", "nested module", "hook")
    # A resume would load the levels over those that the mistake made.
    yield age == "resumed" and route in _IN_STATE_DICT
    if design.source == "data":
        yield route != ("NumPy" if design.is_ahead else "direct")
        yield design.is_ahead and design.data in _WITHOUT_LOADER
        # A scaler skips the one step, which is no fault.
        yield mechanism.phase == "backward" and loop == "scaler"
    elif design.source == "checkpoint":
        yield route not in ("checkpoint", "moving average")
    else:
        yield route == "checkpoint" or (design.is_ahead and route == "direct")
