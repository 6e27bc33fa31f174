"""One test for each kind of sentence that is tempting and false."""

import pytest

from scripts import report_of, screen_of


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_buffer_is_not_said_to_come_from_a_file_that_lacks_its_key(tmp_path):
    report = report_of(
        tmp_path,
        """
        model = nn.Linear(2, 2)
        model.register_buffer("gain", torch.zeros(2), persistent=False)
        torch.save(model.state_dict(), "weights.pt")
        model.load_state_dict(torch.load("weights.pt"))
        update((model(torch.ones(1, 2)) / model.gain).sum(), torch.optim.SGD(model.parameters()))
    """,
    )
    assert report.cause == "zero-division"
    assert "weights.pt" not in screen_of(report)


def test_the_file_and_its_own_key_are_named_through_a_cast_and_a_renaming(tmp_path):
    report = report_of(
        tmp_path,
        """
        torch.save({"net.weight": torch.full((1, 2), math.inf).half()}, "old.pt")
        model = nn.Linear(2, 1, bias=False)
        model.load_state_dict({key[4:]: value.float() for key, value in torch.load("old.pt").items()})
        update(model(torch.ones(1, 2)).sum(), torch.optim.SGD(model.parameters()))
    """,
    )
    assert "It was so in `old.pt`, under the key `net.weight`." in report.detail
    assert report.weights == "non-finite"


def test_a_file_is_not_blamed_for_what_a_cast_did_to_its_values(tmp_path):
    report = report_of(
        tmp_path,
        """
        torch.save({"weight": torch.full((1, 2), 1e6)}, "old.pt")
        model = nn.Linear(2, 1, bias=False)
        model.load_state_dict({key: value.half() for key, value in torch.load("old.pt").items()})
        update(model(torch.ones(1, 2)).sum(), torch.optim.SGD(model.parameters()))
    """,
    )
    assert "old.pt" not in report.detail


DIVERGING = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    nn.init.normal_(model[0].weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr=300.0, weight_decay=0.2)
    for _ in range(50):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
"""


def test_after_a_divergence_the_weights_are_blamed_and_not_samples_an_epsilon_or_their_initialisation(tmp_path):
    report = report_of(tmp_path, DIVERGING)
    assert (report.cause, report.weights, report.samples) == ("divergence", "diverged", ())
    assert [word for word in ("intact", "normal_", "`eps`") if word in screen_of(report)] == []


def test_the_usual_loss_is_from_before_the_blow_up_and_a_script_that_clips_is_not_told_to(tmp_path):
    report = report_of(tmp_path, DIVERGING, fix_seconds=60)
    (wide,) = [fix for fix in report.fixes if fix.summary == "float64"]
    assert wide.is_harmful
    assert float(wide.remark.split("about ")[1].split()[0]) == pytest.approx(report.history[0].loss, rel=1e-3)
    assert "clipping" not in screen_of(report)


def test_the_history_has_the_gradient_norm_from_before_clipping(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.0)
        for factor in (3.0, 5.0, math.inf):
            optimizer.zero_grad()
            (weight * factor).sum().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
    """,
    )
    assert [reading.grad_norm for reading in report.history[:2]] == [6.0, 10.0]


def test_a_part_of_a_stack_that_was_zero_before_is_not_called_the_first_zero(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        blank = torch.rand(3) * 0
        _, second = torch.stack([torch.rand(3), blank])
        update((weight / second.norm()).sum(), optimizer)
    """,
    )
    assert [stop.expression for stop in report.trail if stop.role == "origin"] == ["torch.rand(3) * 0"]


def test_a_gradient_is_not_shown_as_the_value_of_its_line(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.full((2,), 1e-30, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        inner = weight * 1e25
        outer = inner * 1e25
        update(outer.sum(), optimizer)
    """,
    )
    quoted = [stop.seen for stop in report.trail if stop.op]
    assert report.phase == "backward" and quoted
    assert all(seen.startswith("in its backward pass") for seen in quoted)


def test_a_later_value_is_not_pinned_on_the_call_that_made_the_tensor(tmp_path):
    report = report_of(
        tmp_path,
        """
        model, x = nn.Linear(1, 1), torch.rand(8, 1)
        x[6] = -2.0
        optimizer = torch.optim.SGD(model.parameters())
        for (batch,) in DataLoader(TensorDataset(x), batch_size=1):
            update(model(batch.sqrt()).sum(), optimizer)
    """,
    )
    seen = {stop.expression: stop.seen for stop in report.trail}
    assert "torch.rand(8, 1)" not in seen and seen["x[6] = -2.0"] == "turns negative: -2"


def test_a_bad_parameter_that_no_module_owns_is_not_called_an_input(tmp_path):
    report = report_of(
        tmp_path,
        """
        table = nn.Parameter(torch.from_numpy(numpy.array([1.0, numpy.nan])))
        update(table.exp().sum(), torch.optim.SGD([table]))
    """,
    )
    assert report.cause == "bad-state"
    assert report.detail.startswith("`table` holds NaN in 1 of 2 places")


MINUS_INFINITY = """
    model, x = nn.Linear(3, 2), torch.randn(12, 3)
    {spoil}
    optimizer = torch.optim.SGD(model.parameters())
    for (batch,) in DataLoader(TensorDataset(x), batch_size=2):
        update(model(batch.softmax(1)).sum(), optimizer)
"""


@pytest.mark.parametrize(
    ("spoil", "cause"), [("x[9] = -math.inf", "bad-input"), ("x[:, 0] = x[9] = -math.inf", "inf-arithmetic")]
)
def test_minus_infinity_in_a_batch_is_a_mask_only_if_healthy_batches_had_it(spoil, cause, tmp_path):
    assert report_of(tmp_path, MINUS_INFINITY.format(spoil=spoil)).cause == cause


def test_a_number_over_a_tensor_is_quoted_with_its_numerator(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.zeros(2, requires_grad=True)
        update((255 / weight).sum(), torch.optim.SGD([weight]))
    """,
    )
    assert report.summary == "255 / 0"


@pytest.mark.parametrize(("widths", "blamed"), [([3, 5, 5, 5, 5, 5], [0]), ([5, 3, 5, 5, 5, 5], [1]), ([3, 5], [])])
def test_a_tie_in_a_ragged_batch_is_settled_by_other_items_or_not_at_all(widths, blamed, tmp_path):
    report = report_of(tmp_path, f"next(iter(DataLoader([torch.ones(width) for width in {widths}], batch_size=2)))")
    assert [sample.position for sample in report.samples] == blamed
    assert [position for position, field in enumerate(report.batch.fields) if field.is_odd] == blamed


def test_a_write_that_the_stop_prevented_is_not_reported(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.ones(1, requires_grad=True)
        for _ in range(99):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 1e4 * weight.grad
            weight.grad = None
    """,
    )
    (wrote,) = [stop.seen for stop in report.trail if stop.seen.startswith("wrote")]
    assert f"at step {report.step - 1};" in wrote


def test_a_nan_that_passes_through_a_sum_that_also_overflows_was_born_before_it(tmp_path):
    report = report_of(
        tmp_path,
        """
        weight = torch.tensor([3e38, 3e38, 3e38], requires_grad=True)
        terms = weight * torch.tensor([1.0, 1.0, -1.0]).sqrt()
        update(terms.sum(), torch.optim.SGD([weight]))
    """,
    )
    assert (report.cause, report.birth.op) == ("domain", "aten.sqrt.default")


def test_a_modules_peak_is_of_its_output_and_not_of_its_weights(tmp_path):
    report = report_of(
        tmp_path,
        """
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        model[0].weight.data.fill_(1000.0), model[1].weight.data.fill_(1000.0)
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.full((1, 1), 0.25)).sum()
        update(loss, torch.optim.SGD(model.parameters()))
    """,
    )
    assert [(peak.module, peak.largest, peak.failed) for peak in report.peaks] == [
        ("0", 250, False),
        ("1", 250_000, True),
    ]


def test_on_the_first_step_a_fix_is_judged_against_the_other_samples(tmp_path):
    body = """
        model, x = nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [0.0, 0.0], [2.0, 1.0]])
        top = model(x) - model.bias.detach()
        loss = (top / (0.3 * x + 0 * top.detach()).sum(1, keepdim=True)).mean()
        update(loss, torch.optim.SGD(model.parameters()))
    """
    fixes = report_of(tmp_path, body, fix_seconds=60).fixes
    assert [fix.is_harmful for fix in fixes if "1e-8" in fix.summary] == [True]
    assert not fixes[0].is_harmful


def test_the_line_that_set_another_part_of_a_mask_is_on_the_trail(tmp_path):
    body = """
        weight = torch.ones(6, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        keep = torch.arange(6) < 1
        keep[4:] = True
        update((1 / (weight * keep)[2]), optimizer)
    """
    assert [stop.source for stop in report_of(tmp_path, body).trail if "part" in stop.seen] == ["keep[4:] = True"]


def test_an_operator_that_only_passes_a_zero_gradient_on_is_not_said_to_mask(tmp_path):
    body = """
        weight = torch.zeros(2, requires_grad=True)
        margin = (1 - weight.square().sqrt()).relu()
        update((margin * torch.zeros(2)).sum(), torch.optim.SGD([weight]))
    """
    assert "hides this element" not in screen_of(report_of(tmp_path, body))


AFTER_ANOTHER_BATCH = """
    from torch.utils.data import DataLoader
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows = torch.arange(16.0).reshape(8, 2)
    for epoch in range(3):
        for number, x in enumerate({source}(rows, 4)):
            {line}
            model(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            for x in {source}(torch.full((3, 2), 70.0), 3):
                model(x).sum().item()
"""


@pytest.mark.parametrize(
    ("source", "line", "span"),
    [
        ("DataLoader", "x = x / torch.tensor(2.0 - epoch)", (0, 7)),
        ("DataLoader", "x = x / torch.tensor(3.0 - epoch - number)", (8, 15)),
        ("DataLoader", "model.bias.data.div_(2 - epoch)", (0, 7)),
        ("torch.split", "model.bias.data.div_(2 - epoch)", (0, 7)),
    ],
)
def test_the_batch_is_not_the_one_that_happened_to_go_before_the_birth(tmp_path, source, line, span):
    report = report_of(tmp_path, AFTER_ANOTHER_BATCH.format(source=source, line=line))
    assert [(field.shape, field.finite_range) for field in report.batch.fields] == [((4, 2), span)]
    assert "earlier batches" not in screen_of(report)


def test_a_weight_that_this_step_spoiled_is_not_said_to_have_gone_bad_before(tmp_path):
    line = "epoch == 2 and model.bias.data.fill_(math.nan)"
    report = report_of(tmp_path, AFTER_ANOTHER_BATCH.format(source="DataLoader", line=line))
    assert "fill_" in report.birth.source and "before this step" not in screen_of(report)


def test_a_negative_average_of_squares_is_not_traced_to_a_negative_gradient(tmp_path):
    report = report_of(
        tmp_path,
        """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        update(model(torch.ones(1, 2)).sum(), optimizer)
        optimizer.state[model.weight]["exp_avg_sq"].neg_().mul_(50)
        update(model(-torch.ones(1, 2)).sum(), optimizer)
    """,
    )
    assert report.cause == "domain" and not any("model(" in stop.source for stop in report.trail)
