# ruff: noqa: F811
import html
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from page_browser import OPEN_ALL, OVERHANG, browser, show  # noqa: F401
from page_reports import full_previews, full_report, with_every_string

from whynan.records import ArgumentEdit, Batch, BatchField, Birth, Fix, Pattern, Peak, Reading, Report, Sample, Stop
from whynan.report import page

HOSTILE = "</title></style></script></code></pre>\"'><img src=x onerror=\"document.title='run'\"><i>{{ 7 * 7 }}`<i>`"
EXTREMES = {
    "thirty orders": [10.0 ** (step * 0.03 - 10) for step in range(1000)],
    "both signs": [0.0, -1e-9, 1.0, -3.0, 1e20, -1e25],
    "ends of float64": [sys.float_info.max, -sys.float_info.max, sys.float_info.max],
    "smallest to largest": [5e-324, sys.float_info.max],
    "all zero": [0.0, 0.0],
    "one": [1.0, None],
    "gaps": [1.0, None, math.nan, 2.0, -math.inf, 3.0, None],
    "nothing finite": [math.nan] * 1000,
}

# The worst contrast between a piece of text and the nearest background behind it, by WCAG's formula.
WORST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  return Math.min(...[...document.body.querySelectorAll("*")]
    .filter((element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim()))
    .map((element) => {
      const style = getComputedStyle(element);
      const ratio = light(channels(element instanceof SVGElement ? style.fill : style.color)) / light(behind(element));
      return Math.max(ratio, 1 / ratio);
    }));
}"""


def history_of(values):
    readings = tuple(Reading(step=step, loss=value) for step, value in enumerate(values))
    return Report(step=len(values) - 1, history=readings)


def test_the_first_screen_of_a_phone_gives_the_verdict_and_underlines_the_expression(show):
    tab = show(width=360)

    assert tab.inner_text("h1") == "Step 12 went NaN in the forward pass: 0 / 0"
    assert tab.inner_text("header .source") == "return 1 - overlap / area"
    assert tab.inner_text("header mark") == "overlap / area"
    assert tab.eval_on_selector("header mark", "mark => getComputedStyle(mark).textDecorationLine") == "underline"
    assert tab.inner_text(".detail code") == "area"
    assert tab.locator("header a[href='#fixes']").bounding_box()["y"] < 740
    tab.evaluate(OPEN_ALL)
    assert tab.evaluate(OVERHANG) == 0


def test_every_part_of_the_report_is_shown_in_words_as_well_as_colour(show):
    tab = show()

    assert [" ".join(text.split()) for text in tab.locator(".path span:has(.role)").all_inner_texts()] == [
        "Origin data.py:12",
        "Setting train.py:8",
        "Passes through losses.py:30",
        "NaN is born losses.py:31 in criterion.dice (Dice)",
        "Spreads train.py:52 in head",
        "Symptom",
    ]
    assert tab.locator(".fixes .outcome").all_inner_texts() == ["✓ works", "✗ no help", "? not tried"]
    assert tab.locator(".peaks code:visible").all_inner_texts() == [f"blocks.{at}.mlp" for at in range(4, 14)]
    assert tab.inner_text(".peaks li:has(.striped)").split() == ["blocks.11.mlp", "9,528", "✗", "overflowed"]
    assert tab.locator(".pictures li").first.inner_text().split()[1:4] == ["Guilty", "sample", "2"]
    assert tab.evaluate("[...document.images].map((image) => image.naturalWidth)") == [132] * 8
    assert tab.locator("#history figcaption").all_inner_texts() == [
        "Loss from 2 to NaN",
        "Gradient norm from 1 to Inf, log scale",
        "Learning rate 0.001 throughout",
        "Loss scale 65,536 throughout",
    ]
    assert "It is the maths" in tab.inner_text("#kernel")
    assert "workers were not watched" in tab.inner_text("#unseen")
    assert "2.6.0" in tab.inner_text("#environment")
    tab.click("header a:text('Division by zero')")
    assert "A divisor was exactly 0" in tab.inner_text(":target")


def test_the_map_marks_the_bad_sample_and_channels(show):
    box = (
        show()
        .locator(".map .over")
        .first.evaluate("path => { const {x, y, width, height} = path.getBBox(); return [x, y, width, height] }")
    )

    assert [round(length / 12) for length in box] == [1, 2, 3, 1]


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 22, 27)")])
def test_text_has_enough_contrast(show, scheme, paper):
    tab = show(color_scheme=scheme)

    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == paper
    assert tab.evaluate(WORST_CONTRAST) >= 4.5


def test_the_keyboard_reaches_every_control_in_order_and_shows_where_it_is(show):
    tab = show()
    tab.evaluate(OPEN_ALL)
    tab.evaluate("""() => {
      window.controls = [...document.querySelectorAll("a, button, summary, .scrolls, .lines")];
      window.reached = [];
      onkeyup = ({target}) => reached.push([controls.indexOf(target), getComputedStyle(target).outlineStyle]);
    }""")
    count = tab.evaluate("controls.length")

    for _ in range(count):
        tab.keyboard.press("Tab")

    assert count > 20
    assert tab.evaluate("reached") == [[at, "solid"] for at in range(count)]


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_a_button_copies_the_code_of_a_fix(show, has_clipboard_api):
    tab = show(permissions=["clipboard-read", "clipboard-write"])
    tab.evaluate("navigator.clipboard.writeText('')")
    if not has_clipboard_api:
        tab.evaluate("navigator.clipboard.writeText = undefined")

    tab.locator("#fixes button").press("Enter")

    tab.wait_for_selector("button:text('Copied')")
    assert tab.evaluate("navigator.clipboard.readText()") == "if index == 50:\n    continue"


def test_without_scripts_a_click_selects_the_code_and_no_dead_button_shows(show):
    tab = show(java_script_enabled=False)

    tab.locator("#fixes .copyable pre").first.click()

    assert tab.evaluate("getSelection().toString()").strip() == "if index == 50:\n    continue"
    assert tab.locator("button:visible").count() == 0


def test_links_stay_inside_the_frame_of_a_notebook(show):
    document = html.escape(page.render(full_report()))
    tab = show(f'<iframe sandbox="allow-scripts" width="900" height="600" srcdoc="{document}"></iframe>')
    frame = tab.frames[1]

    frame.click("nav a:text('History')")

    assert frame.evaluate("[location.href, document.activeElement.id]") == ["about:srcdoc", "history"]


@pytest.mark.parametrize("keep", [(), ("origin", "setting", "guilty", "zero-division", "works", "no help", "maths")])
def test_hostile_text_stays_text_and_fits_a_phone(show, keep):
    def hostile(text):
        return text if text in keep else HOSTILE + "W" * 150

    tab = show(page.render(*with_every_string((full_report(), full_previews()), hostile)), width=360)
    tab.evaluate(OPEN_ALL)

    assert tab.locator("i, [onerror]").count() == 0
    assert tab.locator("script").count() == 1
    assert HOSTILE in tab.inner_text("header .file")
    assert "7 * 7" in tab.title()
    assert tab.evaluate(OVERHANG) == 0


def test_the_policy_stops_markup_that_got_past_the_escaping(show):
    smuggled = "<script>document.title = 'run'</script><style>h1 { display: none }</style></body>"

    tab = show(page.render(full_report()).replace("</body>", smuggled))

    assert tab.title().startswith("Step 12")
    assert tab.is_visible("h1")
    assert [text for text in tab.complaints if "Content Security Policy" in text] == tab.complaints != []
    tab.complaints.clear()


def test_characters_that_would_disguise_a_fix_are_spelled_out():
    fix = Fix(summary="name\udcff", example="safe()\u202e\x00\n\tmore()")

    document = page.render(Report(fixes=(fix,), notes=("a\u200bb",))).encode()

    assert b"safe()\\u202e\\x00\n\tmore()" in re.sub(rb"</?span[^>]*>", b"", document)
    assert b"name\\udcff" in document
    assert b"a\\u200bb" in document


def test_sections_without_data_are_left_out():
    def sections(report):
        return re.findall(r'<section id="(\w+)"', page.render(report))

    assert sections(Report()) == ["cause"]
    assert sections(Report(cause="from-a-later-version", history=(Reading(step=0),), pattern=Pattern())) == []
    assert len(sections(full_report())) == 10


def test_only_a_verified_fix_is_said_to_work():
    document = page.render(Report(fixes=(Fix(summary="float64", outcome="no help"), Fix(summary="skip it"))))

    assert "✓" not in document


@pytest.mark.parametrize("values", EXTREMES.values(), ids=EXTREMES)
def test_any_history_is_drawn_inside_its_chart(values):
    chart = re.search(r'<svg class="curve".*</svg>', page.render(history_of(values)))[0]

    line = re.search(r'class="line" d="([^"]*)"', chart)[1]
    points = [tuple(map(float, point.split())) for point in re.split("[ML]", line)[1:]]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    assert len(points) == len(finite)
    assert all(0 <= across <= 100 and 46 <= down <= 146 for across, down in points)
    heights = [down for _, (_, down) in sorted(zip(finite, points, strict=True))]
    assert heights == sorted(heights, reverse=True)
    assert len(set(heights)) == len(set(finite))
    assert ('class="cross"' in chart) == any(value is not None and not math.isfinite(value) for value in values)


def test_the_ticks_of_a_nearly_flat_series_differ():
    ticks = re.findall(r'<text x="-6"[^>]*>([^<]*)', page.render(history_of([2.0, 2.002, 2.001])))

    assert sorted(ticks) == ["2", "2.001", "2.002"]


def test_a_sample_is_not_called_guilty_of_a_faulty_kernel():
    document = page.render(replace(full_report(), cause="kernel"), full_previews())

    assert "Affected" in document
    assert "Guilty" not in document


def test_senseless_numbers_still_give_a_page(show):
    numbers = (math.nan, math.inf, -1.0, 0.0, 1.0)
    report = replace(
        history_of(numbers),
        step=10**400,
        birth=Birth(source="x / y", column=90, end_column=-3),
        peaks=tuple(Peak(module="m", dtype="d", largest=a, limit=b) for a in numbers for b in numbers),
        pattern=Pattern(shape=(-2, -1, 3), bad=-5, plane=(numbers, (), (2.0,)), by_sample=((), ())),
    )

    assert show(page.render(report)).inner_text("header .source") == "x / y"


def test_a_very_long_report_gives_a_page_of_bounded_size_that_keeps_the_origin():
    stops = (*[Stop(file="loop.py", line=1, source="h = cell(h)")] * 10000, Stop(file="first.py", line=2))
    peaks = (Peak(module="m", dtype="float16", largest=1, limit=65504),) * 10000

    document = page.render(replace(full_report(), trail=stops, peaks=peaks, detail="x" * 10**6))

    assert len(document) < 300_000
    assert "first.py:2" in document
    assert "9971 more in report.json" in document


def test_the_page_and_the_causes_need_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import whynan.report.explain, whynan.records, whynan.report.page\n"
        "whynan.report.page.render(whynan.records.Report())"
    )

    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("width", [360, 1280])
def test_no_code_and_no_range_is_out_of_view(show, width):
    code = "if keep:\n    " + " + ".join(f"a_rather_long_name_{number}" for number in range(12))
    field = BatchField(name='batch["pixels"]', shape=(8, 3, 224, 224), dtype="float32", finite_range=(-2.118, 65535.0))
    report = Report(fixes=(Fix(summary="sum", example=code),), batch=Batch(size=8, fields=(field,)))
    tab = show(page.render(report), width)
    clipped = "[...document.querySelectorAll('pre, .fields')].filter((box) => box.scrollWidth > box.clientWidth).length"
    assert tab.evaluate(clipped) == 0
    assert tab.text_content(".copyable code") == code


def test_wrapped_code_leaves_a_phone_most_of_its_width(show):
    tab = show(page.render(Report(fixes=(Fix(summary="sum", example="x = 1\n" + "name + " * 30),))), 360)

    left_edges = tab.locator("#fixes .row").last.evaluate("""row => {
      const range = document.createRange();
      range.selectNodeContents(row);
      return [...range.getClientRects()].map((line) => line.left);
    }""")

    assert 0 < left_edges[-1] - left_edges[0] < 20


def test_the_sample_has_its_name_in_the_verdict_and_under_its_picture(show):
    report = replace(full_report(), samples=(Sample(position=2, dataset_index=50, name="tiles/a_17.png"),))

    tab = show(page.render(report, full_previews()))

    assert "tiles/a_17.png" in tab.inner_text("header")
    assert set(tab.locator(".pictures li:has-text('a_17') .alarm:has-text('Guilty')").all_inner_texts()) == {"✗ Guilty"}
    assert "a_17" not in "".join(tab.locator(".pictures .healthy").all_inner_texts())


def test_a_flag_is_named_and_its_new_words_can_be_copied(show):
    flag = Stop(source="--lr 30", expression="--lr 30", seen="this setting has that value", is_choice=True)
    fix = Fix(summary="a lower rate", arguments=(ArgumentEdit(old=("--lr", "30"), new=("--lr", "1e-3", "a b")),))

    tab = show(page.render(Report(trail=(flag,), fixes=(fix,))))

    assert "--lr 30 on the command line" in tab.inner_text("header")
    assert tab.text_content("#fixes .copyable code") == "--lr 1e-3 'a b'"


def test_readings_that_count_otherwise_than_the_headline_say_so():
    report = replace(history_of([1.0] * 33), iteration=16)

    assert "Their step 32 is the headline's" in page.render(report)
    assert "Their step" not in page.render(replace(report, iteration=32))


def test_a_harmful_fix_has_no_green_badge_and_is_not_put_forward():
    fix = Fix(summary="add an epsilon", verified=True, outcome="works", is_harmful=True)
    document = page.render(Report(fixes=(fix,)))
    assert "! harmful" in document and 'class="outcome works"' not in document


def test_the_bad_elements_have_a_name_and_indices():
    pattern = Pattern(shape=(2, 7, 9), bad=1, plane=((0.0, 1.0), (0.0, 0.0)), tensor="head.weight", first=(1, 0, 8))
    document = page.render(Report(pattern=pattern))
    assert "<code>head.weight</code>" in document and "index [1, 0, 8]" in document
    assert re.findall(r'class="index"[^>]*>(\d+)<', document) == ["0", "8", "0", "6"]
