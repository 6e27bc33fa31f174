"""Grade generated programs, and report the results by axis: `make sweep`."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from harness import reports_in
from screens import screen_in

from generated import claims, truth
from generated.design import AXES, Design, draw
from generated.mechanisms import MECHANISMS
from generated.program import Program, has_failed, losses_in


@dataclass
class Result:
    design: Design
    wrong_fields: list = field(default_factory=list)
    false_sentences: list = field(default_factory=list)
    # What the fixed twin was told, or what watching changed in it.
    twin: str = ""
    screen: str = ""

    @property
    def has_line_and_cause(self):
        return {"line", "cause"}.isdisjoint(self.wrong_fields)

    @property
    def is_perfect(self):
        return not (self.wrong_fields or self.false_sentences or self.twin)


def grade(seed, folder, flags=()):
    """Plain Python proves the program first: it fails, and its twin does not. None if it happens not to fail."""
    design = draw(seed)
    faulty, twin = Program(design, folder / "faulty"), Program(design, folder / "twin", is_fixed=True)
    failing, healthy = faulty.run_plain(), twin.run_plain()
    assert losses_in(healthy) and not has_failed(healthy), f"the twin of {design} fails: {healthy.stderr[-2000:]}"
    if not has_failed(failing):
        return None

    result, watched = Result(design), twin.run_watched(*flags)
    if watched.returncode or "whynan" in watched.stderr or losses_in(watched) != losses_in(healthy):
        result.twin = watched.stderr[-2000:] or "watching changed the losses"
    watched = faulty.run_watched(*flags)
    result.screen, reports = screen_in(watched.stderr), reports_in(faulty.folder / ".whynan")
    if watched.returncode != 3 or len(reports) != 1:
        result.wrong_fields = ["line", "cause", "incident"]
    else:
        result.wrong_fields = truth.mistakes_in(faulty, reports[0], result.screen)
        result.false_sentences = claims.false_sentences(faulty, reports[0], result.screen)
    return result


def table_of(results):
    rows = defaultdict(list)
    for result in results:
        for axis_and_value in result.design.by_axis.items():
            rows[axis_and_value].append(result)
    order = ["mechanism", *AXES]
    yield "| Axis | Value | Programs | Line and cause | Every field | With a false sentence | Twins alarmed |"
    yield "| --- | --- | --- | --- | --- | --- | --- |"
    for (axis, value), some in [
        *sorted(rows.items(), key=lambda row: (order.index(row[0][0]), row[0])),
        (("all", ""), results),
    ]:
        counts = (
            len(some),
            sum(result.has_line_and_cause for result in some),
            sum(not result.wrong_fields for result in some),
            sum(bool(result.false_sentences) for result in some),
            sum(bool(result.twin) for result in some),
        )
        yield f"| {axis} | {value} | {' | '.join(map(str, counts))} |"


def meets_the_bar(results):
    with_line_and_cause = sum(result.has_line_and_cause for result in results) / len(results)
    with_every_field = sum(not result.wrong_fields for result in results) / len(results)
    is_truthful = not any(result.false_sentences or result.twin for result in results)
    return with_line_and_cause >= 0.98 and with_every_field >= 0.9 and is_truthful


def fresh_seed(count):
    """The first of a run of seeds in which each value of each axis has a thirtieth of the programs."""
    while True:
        first = random.randrange(10**9)
        drawn = Counter(pair for seed in range(first, first + count) for pair in draw(seed).by_axis.items())
        if all(drawn[axis, value] >= count // 30 for axis, values in AXES.items() for value in values):
            return first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="grade just these")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, help="the first seed; fresh by default")
    parser.add_argument(
        "--keep", type=Path, help="leave the programs that went wrong, and every screen, in this folder"
    )
    parser.add_argument("--fix-seconds", default="60", help="0 makes a quicker sweep, with no sentences about fixes")
    options = parser.parse_args()
    first = fresh_seed(options.count) if options.first is None else options.first
    seeds = options.seeds or range(first, first + options.count)

    def graded(seed):
        with tempfile.TemporaryDirectory() as scratch:
            result = grade(seed, Path(scratch), [f"--fix-seconds={options.fix_seconds}"])
            if result is None:
                print(seed, "does not fail under plain Python, so another seed takes its place", flush=True)
                return graded(seed + 10**9 * len(MECHANISMS))
            if options.keep:
                options.keep.mkdir(exist_ok=True)
                (options.keep / f"{seed}.txt").write_text(result.screen + "\n")
            if options.keep and not result.is_perfect:
                shutil.rmtree(options.keep / str(seed), ignore_errors=True)
                shutil.copytree(scratch, options.keep / str(seed))
        if not result.is_perfect:
            mistakes = json.dumps([*result.wrong_fields, *result.false_sentences, *filter(None, [result.twin])])
            print(seed, ", ".join(result.design.by_axis.values()), mistakes, flush=True)
        return result

    # More than there are cores, since some programs sleep.
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(graded, seeds))
    print(f"\nSeeds {seeds[0]} to {seeds[-1]}\n", *table_of(results), sep="\n")
    return 0 if meets_the_bar(results) else 1


if __name__ == "__main__":
    sys.exit(main())
