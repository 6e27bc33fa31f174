"""The words of a pattern are read back into a region by an independent parser, and checked against the mask."""

import re

import numpy as np
import pytest

from whynan.arrays.pattern import describe
from whynan.arrays.pattern_map import draw
from whynan.records import Pattern

LIST = r"\d+(?:, \d+)*(?: and \d+)?"


def mask(shape, *regions):
    bad = np.zeros(shape, bool)
    for region in regions:
        bad[region] = True
    return bad


def upscale_damage():
    return mask((4, 3, 16, 16), np.s_[-1, :, -1], np.s_[-1, :, -4:, -1])


class Reader:
    """Reads the words from left to right, and asserts each claim as it goes."""

    def __init__(self, words):
        self.rest = words

    def take(self, pattern):
        found = re.match(pattern, self.rest)
        if found:
            self.rest = self.rest[found.end() :]
        return found

    def indices(self, actual, one, many, suffix="", first="first", last="last"):
        size = len(actual)
        if found := self.take(f"every {one}{suffix} but (?:{one}|{many}) ({LIST})"):
            claimed = set(range(size)) - set(map(int, re.findall(r"\d+", found[1])))
        elif self.take(f"every {one}{suffix}"):
            claimed = range(size)
        elif found := self.take(rf"({first}|{last}) (?:(\d+) {many}|{one}){suffix}"):
            count = int(found[2] or 1)
            claimed = range(count) if found[1] == first else range(size - count, size)
        elif found := self.take(rf"{many} (\d+) to (\d+){suffix}(?: in steps of (\d+))?"):
            claimed = range(int(found[1]), int(found[2]) + 1, int(found[3] or 1))
        elif found := self.take(rf"{one} (\d+){suffix}") or self.take(f"{many} ({LIST}){suffix}"):
            claimed = map(int, re.findall(r"\d+", found[1]))
        elif found := self.take(rf"only (\d+) of (\d+) {many}{suffix} \(from (\d+) to (\d+)\)"):
            claimed = np.flatnonzero(actual)
            assert tuple(map(int, found.groups())) == (len(claimed), size, claimed[0], claimed[-1])
        else:
            return None
        return mask(size, list(claimed))

    def plane(self, actual):
        ones = np.ones(actual.shape, bool)
        if self.take("every row and column"):
            return ones
        if self.take("the border"):
            return ~mask(actual.shape, np.s_[1:-1, 1:-1])
        if self.take("the diagonal"):
            return np.eye(len(actual), dtype=bool)
        if found := self.take("(on and )?(above|below) the diagonal"):
            upper = np.triu(ones, 0 if found[1] else 1)
            return upper if found[2] == "above" else upper.T
        start = self.rest
        try:
            rows = self.indices(actual.any(1), "row", "rows", first="top", last="bottom")
        except AssertionError:
            rows = None
        if rows is not None and self.take("( only)?, "):
            return np.outer(rows, self.indices(actual.any(0), "column", "columns"))
        self.rest = start
        region = ~ones
        if (rows := self.indices(actual.all(1), "row", "rows", first="top", last="bottom")) is not None:
            region[rows] = True
            self.take(" and ")
        if found := self.take("the (left|right) edge"):
            region[:, 0 if found[1] == "left" else -1] = True
        elif (columns := self.indices(actual.all(0), "column", "columns")) is not None:
            region[:, columns] = True
        if found := self.take(r"(?: and )?the (head|foot|left end|right end) of the (\w+) (?:edge|row)"):
            line = {"left": np.s_[:, 0], "right": np.s_[:, -1], "top": 0, "bottom": -1}[found[2]]
            direction = 1 if found[1] in ("head", "left end") else -1
            length = actual[line][::direction].tolist().index(False)
            assert 0 < length <= len(actual[line]) / 2
            region[line][::direction][:length] = True
        return region


def assert_true_of(words, bad, batch_axis):
    if words in ("nowhere", "every element", "the only element"):
        assert {"nowhere": not bad.any(), "every element": bad.all(), "the only element": bad.size == bad.sum() == 1}[
            words
        ]
        return
    reader, rank, region = Reader(words), bad.ndim, np.ones(bad.shape, bool)
    has_plane = rank >= 2 and batch_axis not in (rank - 1, rank - 2) and min(bad.shape[-2:]) > 1
    for axis in range(rank - 2 if has_plane else rank):
        if bad.shape[axis] == 1:
            continue
        if axis == batch_axis:
            names = ("sample", "samples")
        elif rank == 1:
            names = ("element", "elements")
        elif axis >= rank - 2:
            names = ("column", "columns") if axis == rank - 1 else ("row", "rows", "", "top", "bottom")
        else:
            names = (
                ("channel", "channels") if (axis, batch_axis) == (1, 0) else ("index", "indices", f" of axis {axis}")
            )
        others = tuple(other for other in range(rank) if other != axis)
        claimed = reader.indices(bad.any(others), *names)
        assert np.array_equal(claimed, bad.any(others)), words
        region &= np.expand_dims(claimed, others)
        reader.take("( only)?(, )?")
    if has_plane:
        footprint = bad.any(tuple(range(rank - 2)))
        claimed = reader.plane(footprint)
        assert all(np.array_equal(claimed.any(axis), footprint.any(axis)) for axis in (0, 1)), words
        region &= claimed
        reader.take(" only")
    assert not (bad & ~region).any(), words
    if found := reader.take(r" \(([\d,]+) of those ([\d,]+) elements\)"):
        assert [int(number.replace(",", "")) for number in found.groups()] == [bad.sum(), region.sum()], words
    else:
        assert np.array_equal(region, bad), words
    assert reader.rest == "", words


def random_mask(random):
    """A union of a few blocks that favour edges, since noise alone would never reach most of the wording."""
    shape = [int(random.choice([1, 2, 3, 6, 13])) for _ in range(random.integers(1, 6))]
    if len(shape) > 1 and random.random() < 0.5:
        shape[-2:] = [int(random.choice([3, 8, 13]))] * 2

    def pick(size):
        cut, step = int(random.integers(size)), int(random.integers(2, 4))
        options = [np.s_[:]] * 4 + [0, -1, 0, -1, cut, np.s_[cut:], np.s_[: cut + 1], np.s_[cut::step]]
        options += [random.random(size) < 0.5, random.random(size) < 0.85]
        return mask(size, options[random.integers(len(options))])

    bad = np.zeros(shape, bool)
    for _ in range(random.integers(1, 4)):
        bad[np.ix_(*map(pick, shape))] = True
    twist = random.integers(12)
    if twist == 0:
        bad &= random.random(shape) < 0.5
    elif twist == 1 and len(shape) > 1:
        bad = np.triu(bad, random.integers(2))
    elif twist == 2 and len(shape) > 1:
        bad = np.tril(bad, -random.integers(2))
    elif twist == 3 and len(shape) > 1:
        bad &= np.eye(*shape[-2:], dtype=bool)
    return bad


def test_every_statement_is_exactly_true_of_the_mask():
    random, said = np.random.default_rng(0), []
    for _ in range(4000):
        bad = random_mask(random)
        batch_axis = [0, None, int(random.integers(bad.ndim))][random.integers(3)]
        words = describe(bad, batch_axis).words
        assert_true_of(words, bad, batch_axis)
        assert batch_axis is not None or "sample" not in words
        said.append(words)
    for phrase in ("foot of", "head of", "end of", "above the", "below the", "steps of", " but ", "(from", "those"):
        assert any(phrase in words for words in said), phrase


@pytest.mark.parametrize(
    "wrong",
    [
        "last sample only, every channel, bottom row",
        "last 2 samples only, every channel, bottom row and the foot of the right edge",
        "last sample only, every channel, bottom row and the right edge",
        "last sample only, every channel, bottom row and the foot of the left edge",
    ],
)
def test_the_parser_rejects_untrue_words(wrong):
    with pytest.raises(AssertionError):
        assert_true_of(wrong, upscale_damage(), 0)


@pytest.mark.parametrize(
    ("bad", "batch_axis", "words"),
    [
        (upscale_damage(), 0, "last sample only, every channel, bottom row and the foot of the right edge"),
        (mask((4, 3, 5, 5), np.s_[:, 1]), 0, "every sample, channel 1 only, every row and column"),
        (mask((8, 10), np.s_[[2, 5]]), 0, "samples 2 and 5 only, every column"),
        (mask((8, 10), np.s_[:, -1]), None, "the right edge"),
        (mask((6, 4, 3), np.s_[:2, -1]), -2, "first 2 indices of axis 0 only, last sample only, every column"),
        (~mask((5, 6), np.s_[1:-1, 1:-1]), None, "the border"),
        (np.eye(4, dtype=bool), None, "the diagonal"),
        (np.eye(4, dtype=bool), 0, "every sample, every column (4 of those 16 elements)"),
        (mask(9, 4), 3, "element 4 only"),
        (np.array(True), 0, "the only element"),
        (np.array(False), 0, "nowhere"),
        (np.zeros((2, 0, 3), bool), 0, "nowhere"),
    ],
)
def test_wording(bad, batch_axis, words):
    pattern = describe(bad, batch_axis)
    assert (pattern.words, pattern.shape, pattern.bad) == (words, bad.shape, bad.sum())


@pytest.mark.parametrize("shape", [(32, 64, 48, 96), (16, 2, 16, 4096), (5, 7, 3, 2)])
def test_grids_hold_the_share_of_bad_elements_in_each_cell(shape):
    bad = np.random.default_rng(1).random(shape) < 0.3

    def pooled(table):
        rows, columns = min(16, table.shape[0]), min(32, table.shape[1])
        return table.reshape(rows, table.shape[0] // rows, columns, -1).mean((1, 3))

    pattern = describe(np.asfortranarray(bad))
    np.testing.assert_allclose(pattern.plane, pooled(bad.mean((0, 1))))
    np.testing.assert_allclose(pattern.by_sample, pooled(bad.mean((2, 3))))
    assert describe(bad, None).by_sample == ()


def test_map_shows_the_bottom_row_and_the_foot_of_the_right_edge():
    assert draw(describe(upscale_damage()), ascii_only=True) == [
        "................  16 rows down, 16 columns across",
        "................  . none bad, # densest",
        *["................"] * 10,
        *["...............#"] * 3,
        "################",
    ]


def test_map_turns_to_samples_and_channels_when_the_plane_is_uniform():
    lines = draw(describe(mask((3, 4, 5, 5), np.s_[1, 2:])))
    assert [line[:4] for line in lines] == ["····", "··██", "····"]
    assert lines[0].endswith("3 samples down, 4 channels across")


def test_map_is_small_and_never_loses_a_lone_bad_element():
    lines = draw(describe(mask((999, 1001), np.s_[:500], np.s_[-1, -1]), None), ascii_only=True)
    assert len(lines) == 16 and lines[-1] == "." * 31 + ":"
    assert lines[0].endswith("999 rows down, 1,001 columns across, in 16 by 32 cells")


@pytest.mark.parametrize("bad", [mask((4, 4)), ~mask((4, 4)), mask((4, 4), (1, 1)), np.array(True)])
def test_no_map_where_it_would_add_nothing(bad):
    assert draw(describe(bad)) == []


def test_map_survives_an_edited_report():
    grid = ((float("nan"), -3.0, float("inf")), (0.5,), (), (0.0, 1.0) * 100)
    assert max(map(len, draw(Pattern(shape=(4, 4), bad=5, plane=grid)))) < 120
