"""Each plain form, called as its operator's schema has it, against the public function that a card routes there."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from whynan.backend import torch_compat
from whynan.backend.op_call import OpCall
from whynan.kernels.plain_forms import NoPlainForm, plain_form_of
from whynan.portable import policy

NOTHING = torch.empty(0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def plainly(name, *args, **kwargs):
    if (op := policy.find(f"aten.{name}" + ("" if "." in name else ".default"))) is None:
        pytest.skip(f"this torch has no {name}")
    call = OpCall.of(op, args, kwargs)
    with torch.no_grad():
        return plain_form_of(call)(call.with_defaults)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradients(output, inputs):
    upstream = torch.randn_like(output)
    return upstream, list(torch.autograd.grad(output, inputs, upstream))


def test_every_vendors_operator_that_a_step_may_hold_has_one():
    family = re.compile(r"cudnn|miopen|thnn_fused|attention|batch_norm|rms_norm|depthwise|fused_dropout")
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if family.search(name))
    ops = filter(None, (policy.find(name if name.count(".") == 2 else f"{name}.default") for name in names))
    device_only = [op for op in ops if not policy.refusal(op) and not torch_compat.has_kernel(op, "cpu")]

    lacking = {OpCall(op, {}).name for op in device_only if plain_form_of(OpCall(op, {})) is None}

    assert len(device_only) > 45
    assert {name for name in lacking if not name.endswith(("_no_dropout_inplace", "_for_mps"))} == set()


def test_convolutions():
    x, weight, bias, z = torch.randn(2, 4, 7, 7), torch.randn(4, 2, 3, 3), torch.randn(4), torch.randn(2, 4, 4, 4)
    stride, padding, dilation, single = [2, 2], [1, 1], [1, 1], weight[:, :1]
    bare, biased = (functional.conv2d(x, weight, each, stride, padding, dilation, 2) for each in (None, bias))
    depthwise = functional.conv2d(x, single, bias, stride, padding, dilation, 4)
    transposed = functional.conv_transpose2d(x, weight, None, stride, padding, [1, 0], 2, dilation)
    flags = False, False

    assert_close(plainly("cudnn_convolution", x, weight, padding, stride, dilation, 2, *flags, True), [bare])
    assert_close(plainly("miopen_convolution", x, weight, bias, padding, stride, dilation, 2, *flags), [biased])
    assert_close(plainly("_conv_depthwise2d", x, single, [3, 3], bias, stride, padding, dilation), [depthwise])
    options = padding, [1, 0], stride, dilation, 2, *flags
    assert_close(plainly("cudnn_convolution_transpose", x, weight, *options, True), [transposed])
    fused = plainly("cudnn_convolution_add_relu", x, weight, z, 0.5, bias, stride, padding, dilation, 2)
    assert_close(fused, [(biased + 0.5 * z).relu()])


@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
def test_batch_norm(vendor):
    norm, x, running = nn.BatchNorm2d(3), leaf(4, 3, 2, 2), [torch.zeros(3), torch.ones(3)]
    upstream, gradients = with_gradients(expected := norm(x), [x, norm.weight, norm.bias])

    output, *saved = plainly(f"{vendor}_batch_norm", x, norm.weight, norm.bias, *running, True, 0.1, 1e-5)
    rest = 1e-5, *[NOTHING] * (vendor == "cudnn")

    assert_close([output, *saved[-2:]], [expected, norm.running_mean, norm.running_var])
    assert_close(
        plainly(f"{vendor}_batch_norm_backward", x, upstream, norm.weight, *running, *saved[:2], *rest), gradients
    )


def test_the_pieces_of_sync_batch_norm_add_up_to_a_norm_over_all_ranks():
    norm, x, running = nn.BatchNorm1d(3), leaf(7, 3, 2), [torch.zeros(3), torch.ones(3)]
    nn.init.normal_(norm.weight)
    upstream, (of_input, of_weight, of_bias) = with_gradients(expected := norm(x), [x, norm.weight, norm.bias])
    ranks, counts = x.split([5, 2]), torch.tensor([10, 4])

    local = map(torch.stack, zip(*(plainly("batch_norm_stats", part, 1e-5) for part in ranks), strict=True))
    *shared, mean, variance = plainly(
        "batch_norm_gather_stats_with_counts", ranks[0], *local, *running, 0.1, 1e-5, counts
    )
    *sums, weight, bias = plainly("batch_norm_backward_reduce", upstream, x, *shared, norm.weight, True, True, True)

    assert_close([mean, variance, weight, bias], [norm.running_mean, norm.running_var, of_weight, of_bias])
    assert_close(plainly("batch_norm_elemt", x, norm.weight, norm.bias, *shared, 1e-5), [expected])
    assert_close(plainly("batch_norm_backward_elemt", upstream, x, *shared, norm.weight, *sums, counts), [of_input])


def test_rms_norm_backward():
    x, weight = leaf(3, 2, 4), leaf(2, 4)
    upstream, gradients = with_gradients(functional.rms_norm(x, (2, 4), weight, 1e-5), [x, weight])
    operands = upstream, x, [2, 4], (x.square().mean((1, 2)) + 1e-5).rsqrt(), weight

    assert_close(plainly("_fused_rms_norm_backward", *operands, [True, True]), gradients)
    assert_close(plainly("_fused_rms_norm_backward", *operands, [False, True]), gradients[1:])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("mode", "build", "is_packed"),
    [
        (0, lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), False),
        (1, lambda: nn.RNN(3, 4, 2, batch_first=True), False),
        (2, lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, bias=False), True),
        (2, lambda: nn.LSTM(3, 4, proj_size=2), False),
        (3, lambda: nn.GRU(3, 4), True),
    ],
)
def test_recurrent_layers(mode, build, is_packed):
    layer, x = build(), leaf(5, 5, 3)
    count, weights = layer.num_layers * (1 + layer.bidirectional), list(layer.parameters())
    h, c = leaf(count, 5, layer.proj_size or 4), leaf(count, 5, 4) if mode == 2 else None
    given = pack_padded_sequence(x, [5, 4, 4, 2, 1]) if is_packed else x
    x, sizes = (given.data, given.batch_sizes.tolist()) if is_packed else (x, [])
    output, state = layer(given, h if c is None else (h, c))
    output = output.data if is_packed else output
    upstream, gradients = with_gradients(output, [x, h, *([] if c is None else [c]), *weights])
    operands = x, weights, len(weights) // count, None, h, c
    options = mode, 4, layer.proj_size, layer.num_layers, layer.batch_first, 0.0, True, layer.bidirectional, sizes, None

    assert_close(plainly("_cudnn_rnn", *operands, *options), [output, *(state if mode == 2 else [state])])
    backward = plainly("_cudnn_rnn_backward", *operands, output, upstream, None, None, *options, NOTHING, [True] * 4)
    assert_close(backward, gradients)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_fused_cells(kind):
    cell = nn.LSTMCell(3, 4) if kind == "lstm" else nn.GRUCell(3, 4)
    x, h, c = leaf(2, 3), leaf(2, 4), leaf(2, 4)
    expected = cell(x, (h, c))[0] if kind == "lstm" else cell(x, h)
    upstream, (of_x, of_bias) = with_gradients(expected, [x, cell.bias_hh])
    gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T

    output, *kept = plainly(f"_thnn_fused_{kind}_cell", *gates, c if kind == "lstm" else h, cell.bias_ih, cell.bias_hh)
    if kind == "lstm":
        gradients = plainly("_thnn_fused_lstm_cell_backward_impl", upstream, None, c, *kept, True)
    else:
        gradients = plainly("_thnn_fused_gru_cell_backward", upstream, *kept, True)

    assert_close([output, gradients[0] @ cell.weight_ih, gradients[-1]], [expected, of_x, of_bias])


@pytest.mark.parametrize(("overload", "lengths"), [("default", list), ("Tensor", torch.tensor)])
def test_ctc_loss(overload, lengths):
    scores, targets = leaf(6, 2, 4).log_softmax(2), torch.tensor([1, 2, 3, 1, 2], dtype=torch.int32)
    losses = functional.ctc_loss(scores, targets, [6, 6], [3, 2], reduction="none")

    found = plainly(f"_cudnn_ctc_loss.{overload}", scores, targets, lengths([6, 6]), lengths([3, 2]), 0, True, False)

    assert_close(found, [losses, *torch.autograd.grad(losses.sum(), scores)])


def test_grids():
    theta, image = leaf(2, 2, 3), leaf(2, 1, 4, 5)
    grid = functional.affine_grid(theta, [2, 1, 3, 4], align_corners=True)
    sampled = functional.grid_sample(image, grid, align_corners=True)
    upstream, (of_image, of_grid, of_theta) = with_gradients(sampled, [image, grid, theta])

    assert_close(plainly("cudnn_affine_grid_generator", theta, 2, 1, 3, 4), [grid])
    assert_close(plainly("cudnn_affine_grid_generator_backward", of_grid, 2, 1, 3, 4), [of_theta])
    assert_close(plainly("cudnn_grid_sampler", image, grid), [sampled])
    assert_close(plainly("cudnn_grid_sampler_backward", image, grid, upstream), [of_image, of_grid])


def attention(query, key, value, bias, diagonal):
    scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
    return scores.masked_fill(torch.ones(3, 5).tril(diagonal) == 0, -torch.inf).softmax(-1) @ value


def test_efficient_attention_with_a_learnt_bias():
    operands = leaf(1, 2, 3, 4), leaf(1, 2, 5, 4), leaf(1, 2, 5, 4), leaf(1, 2, 3, 5)
    upstream, gradients = with_gradients(expected := attention(*operands, diagonal=0), operands)
    name = "_scaled_dot_product_efficient_attention"

    assert_close(plainly(name, *operands, True, 0.0, True)[0], expected)
    assert_close(plainly(f"{name}_backward", upstream, *operands, *[NOTHING] * 4, 0.0, [True] * 4, True), gradients)


def test_flash_attention_takes_time_first_and_ends_its_diagonal_at_the_last_key():
    operands = leaf(1, 3, 2, 4), leaf(1, 5, 2, 4), leaf(1, 5, 2, 4)
    expected = attention(*(each.transpose(1, 2) for each in operands), 0, diagonal=2).transpose(1, 2)
    upstream, gradients = with_gradients(expected, operands)
    options = None, None, 3, 5, 0.0, True

    assert_close(plainly("_flash_attention_forward", *operands, *options, False)[0], expected)
    assert_close(plainly("_flash_attention_backward", upstream, *operands, None, None, *options, None, None), gradients)
    with pytest.raises(NoPlainForm, match="packed"):
        plainly("_flash_attention_forward", *operands, torch.tensor([0, 3]), *options[1:], False)
    with pytest.raises(NoPlainForm, match="window"):
        plainly("_flash_attention_forward", *operands, *options, False, window_size_left=2)


def test_fused_dropout_keeps_the_share_that_it_is_given():
    output, mask = plainly("_fused_dropout", torch.ones(1000), 0.8)

    assert 700 < int(mask.sum()) < 900
    assert_close([output, *plainly("_masked_scale", torch.ones(1000), mask, 1.25)], [mask * 1.25] * 2)


def test_products_and_pools():
    x, weight, bias, image = leaf(2, 3, 4), leaf(5, 4), leaf(5), leaf(1, 1, 4, 4)
    upstream, gradients = with_gradients(functional.linear(x, weight, bias), [x, weight, bias])
    assert_close(plainly("linear_backward", x, upstream, weight, [True] * 3), gradients)
    assert_close(plainly("matmul_backward", upstream, x, weight.T, [False, True]), [gradients[1].T])
    upstream, gradients = with_gradients(functional.max_pool2d(image, 2), [image])
    assert_close(plainly("max_pool2d_backward", upstream, image, [2, 2]), gradients)

    large = torch.full((1, 1), 300.0, dtype=torch.float16)
    assert plain_form_of(OpCall(torch.ops.aten.addmm.default, {})) is None
    assert_close(plainly("addmm.dtype", large, large, large, torch.float32, beta=2), [torch.tensor([[90600.0]])])
