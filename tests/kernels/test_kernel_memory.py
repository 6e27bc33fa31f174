import ctypes
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from whynan.backend.op_call import OpCall
from whynan.describe.kernel import kernel_detail, kernel_evidence
from whynan.kernels import check_kernel, judge_native, judge_operator
from whynan.kernels.reruns import run_in_float64

SOURCES = Path(__file__).parents[1] / "kernels"
COMPILERS = {
    "c": ["cc", "-O1", "-shared", "-fPIC", SOURCES / "stencils.c", "-lm"],
    "rust": ["rustc", "-O", "--crate-type=cdylib", SOURCES / "stencils.rs"],
}
OVER_READ = "reads past the end of operand 0, up to 12 bytes (3 elements)"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    built = {}

    def library(language):
        command = COMPILERS[language]
        if shutil.which(command[0]) is None:
            pytest.skip(f"{command[0]} is not installed")
        if language not in built:
            path = tmp_path_factory.mktemp(language) / ("stencils.dll" if sys.platform == "win32" else "stencils.so")
            subprocess.run([*command, "-o", path], check=True)
            built[language] = ctypes.CDLL(str(path))
        return built[language]

    return library


@pytest.fixture
def c(build):
    return build("c")


@pytest.fixture(params=COMPILERS)
def native(build, request):
    return build(request.param)


@pytest.fixture(params=["torch", "numpy"])
def x(request):
    values = torch.linspace(1, 2, 10)
    return values if request.param == "torch" else values.numpy()


def filling(kernel):
    def call(source, out):
        pointers = [each.data_ptr() if torch.is_tensor(each) else each.ctypes.data for each in (source, out)]
        return kernel(*map(ctypes.c_void_p, pointers), len(source))

    kernel.restype = None
    return call


def allocating(kernel):
    def call(source):
        out = source.new_empty(len(source)) if torch.is_tensor(source) else np.empty(len(source), source.dtype)
        filling(kernel)(source, out)
        return out

    return call


def texts(check):
    return [finding.text for finding in check.findings]


def smooth(x):
    return (x + x[[*range(1, len(x)), -1]]) / 2


def test_a_correct_kernel_passes(native, x):
    check = check_kernel(allocating(native.smooth), x, reference=smooth)

    assert check.ok
    assert check


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("over_read", OVER_READ),
        ("under_read", "reads before the start of operand 0, up to 8 bytes (2 elements)"),
        ("over_write", "writes past the end of result 0, up to 24 bytes (6 elements)"),
        ("skips_tail", "never writes 2 of the 10 elements of result 0, the first at [8]"),
    ],
)
def test_names_the_buffer_the_side_and_the_distance(native, x, kernel, expected):
    check = check_kernel(allocating(getattr(native, kernel)), x)

    assert texts(check) == [expected]
    assert not check.ok
    assert not check


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("max_over_read", "reads past the end of operand 0, up to 4 bytes (1 element)"),
        ("min_over_read", "reads past the end of operand 0, up to 4 bytes (1 element)"),
        ("under_write", "writes before the start of result 0, up to 4 bytes (1 element)"),
        ("accumulates", "reads result 0 before writing it"),
    ],
)
def test_finds_faults_that_one_fill_would_hide(c, x, kernel, expected):
    assert texts(check_kernel(allocating(getattr(c, kernel)), x)) == [expected]


@pytest.mark.parametrize("sign", [1, -1])
def test_adding_a_zero_of_either_sign_past_the_end_is_found(c, x, sign):
    assert texts(check_kernel(allocating(c.scatters), sign * x)) == [
        "writes past the end of result 0, up to 4 bytes (1 element), without changing the number there, as `+= 0` does"
    ]


def beyond(x, count):
    """The tensor's memory as native code sees it, with `count` elements more."""
    memory = (ctypes.c_char * (x.nbytes + count * x.itemsize)).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.cfloat])
def test_adding_zero_is_found_in_other_dtypes(dtype):
    def add_zeros(x):
        beyond(x, 3).add_(torch.zeros(8, dtype=dtype))

    (finding,) = check_kernel(add_zeros, torch.ones(5, dtype=dtype)).findings

    assert (finding.kind, finding.side, finding.elements) == ("write", "after", 3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float8_e4m3fn])
def test_a_dtype_without_a_signalling_nan_can_be_checked(dtype):
    assert check_kernel(torch.clone, torch.ones(5).to(dtype)).ok


@pytest.mark.parametrize(("rows", "columns"), [(11, 10), (37, 50)])
def test_the_outputs_that_a_stray_read_spoils_are_drawn_in_their_own_shape(rows, columns):
    def add_the_neighbour_below_and_right(x):
        return x.sum(), x + 0 * beyond(x, columns + 1)[columns + 1 :].view(x.shape)

    check = check_kernel(add_the_neighbour_below_and_right, torch.ones(2, 3, rows, columns))

    _, words, *drawing = str(check).splitlines()
    assert words == (
        f"  That spoils {columns + 1} elements of result 1, of shape [2, 3, {rows}, {columns}]: "
        "last sample only, last channel only, bottom row and the foot of the right edge."
    )
    clean = ["." * columns] * (rows - 2)
    assert [line.split()[0] for line in drawing] == [*clean, "." * (columns - 1) + "#", "#" * columns]


def test_each_stray_read_has_a_map_of_its_own(c):
    check = check_kernel(lambda a, b: allocating(c.over_read)(a) + allocating(c.under_read)(b), *torch.ones(2, 10))

    assert [[(each.tensor, each.words) for each in finding.spoiled] for finding in check.findings] == [
        [("result 0", "last 3 elements only")],
        [("result 0", "first 2 elements only")],
    ]


def test_a_finding_carries_its_figures(c):
    (finding,) = check_kernel(allocating(c.over_read), torch.ones(10)).findings

    assert (finding.kind, finding.buffer, finding.side) == ("read", "operand 0", "after")
    assert (finding.distance_bytes, finding.elements) == (12, 3)


def test_an_argument_is_poisoned_only_when_named_as_an_output(c, x):
    out = x * 0

    assert check_kernel(filling(c.skips_tail), x, out).ok
    assert texts(check_kernel(filling(c.skips_tail), x, out, outputs=[1])) == [
        "never writes 2 of the 10 elements of operand 1, the first at [8]"
    ]
    assert not check_kernel(filling(c.skips_tail), x, kwargs={"out": out}).ok
    assert not out.any()


def test_a_filled_argument_is_compared_with_what_the_reference_returns(c, x):
    assert check_kernel(filling(c.smooth), x, x * 0, reference=lambda x, out: smooth(x)).ok
    assert texts(check_kernel(filling(c.smooth), x, x * 0, reference=lambda x, out: x)) == [
        "differs from the reference in 9 of 10 elements of operand 1; at [0] it gives 1.05556, not 1"
    ]


def test_a_kernel_that_ignores_strides_is_caught(c, x):
    assert texts(check_kernel(allocating(c.smooth), x[::2])) == [
        "reads between the elements of operand 0, which is not contiguous"
    ]


def test_a_temporary_made_inside_the_call_is_guarded(c):
    check = check_kernel(lambda x: allocating(c.over_read)(x * 2), torch.ones(10))

    assert texts(check) == ["reads past the end of its own buffer of shape [10], up to 12 bytes (3 elements)"]


def test_the_inside_of_a_custom_operator_is_guarded(c):
    @torch.library.custom_op("whynan_tests::skips_tail", mutates_args=())
    def skips_tail(x: torch.Tensor) -> torch.Tensor:
        return allocating(c.skips_tail)(x)

    op = torch.ops.whynan_tests.skips_tail.default

    assert [finding.kind for finding in check_kernel(skips_tail, torch.ones(10)).findings] == ["unwritten"]
    assert check_kernel(skips_tail, torch.ones(8)).ok
    assert judge_operator(op, (torch.ones(10),), {}, 0, (9,)).verdict == "kernel"
    # The C code reads doubles as floats, so there is no true value to quote.
    with pytest.raises(TypeError, match="unrelated"):
        run_in_float64(OpCall.of(op, (torch.linspace(1, 2, 8),), {}))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.cfloat]
)
def test_the_measured_distance_is_the_planted_one(dtype):
    for distance in np.random.default_rng(0).integers(1, 1500, 3).tolist():

        def peek(x, distance=distance):
            beyond = (ctypes.c_char * dtype.itemsize).from_address(x.data_ptr() + (4 + distance) * dtype.itemsize)
            return x + torch.frombuffer(beyond, dtype=dtype)

        (finding,) = check_kernel(peek, torch.ones(5, dtype=dtype)).findings
        assert (finding.elements, finding.distance_bytes) == (distance, distance * dtype.itemsize)


def test_copies_keep_values_strides_and_overlaps():
    generator = np.random.default_rng(0)
    for _ in range(10):
        array = generator.normal(size=(4, 5, 6))
        steps = generator.integers(1, 4, 3).tolist()
        backwards = array[:: -steps[0], :: steps[1]].transpose(generator.permutation(3))
        tensor = torch.from_numpy(array)[:, :, :: steps[2]].expand(2, -1, -1, -1)
        originals = (array.copy(), backwards.copy(), tensor.clone())

        def inspect(*copies, originals=originals, strides=(backwards.strides, tensor.stride())):  # noqa: B008
            assert all((copy == original).all() for copy, original in zip(copies, originals, strict=True))
            assert (copies[1].strides, copies[2].stride()) == strides
            copies[0][...] = 7
            assert (copies[1] == 7).all()
            assert (copies[2] == 7).all()

        assert check_kernel(inspect, array, backwards, tensor).ok
        assert (array == originals[0]).all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.nn.functional.dropout(x) + np.random.rand(),
        lambda x: torch.nn.functional.layer_norm(x @ x.T, (4,)).softmax(-1).topk(2),
        lambda x: torch.autograd.grad((x.sin() + x.sgn()).sum(), x),
        lambda x: torch.empty(2).resize_(4, 6).copy_(x),
        lambda x: {"log": (x - x).log(), "none": None, "empty": x[:0], "sparse": x.detach().to_sparse()},
        lambda x: np.linalg.inv(np.eye(4) + x.detach().numpy()[:, :4]),
    ],
)
def test_healthy_code_passes_and_leaves_no_trace(fn):
    x = torch.linspace(0, 1, 24).view(4, 6).requires_grad_()
    state, allocator = torch.get_rng_state(), np.empty

    assert check_kernel(fn, x, reference=fn).ok
    assert torch.equal(state, torch.get_rng_state())
    assert np.empty is allocator
    assert x.grad is None


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_a_kernel_that_fails_now_and_then_is_not_said_to_read_out_of_bounds(period):
    calls = itertools.count(1)

    check = check_kernel(lambda x: x * (1 if next(calls) % period else torch.nan), torch.ones(3))

    assert [finding.kind for finding in check.findings] == ["unstable"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: check_kernel(x), TypeError, "must be callable"),
        (lambda x: check_kernel(torch.neg, x, reference=x), TypeError, "reference must be a function"),
        (lambda x: check_kernel(torch.neg, x, reference=lambda x: None), ValueError, "reference returned no"),
        (lambda x: check_kernel(torch.neg, x, outputs=[1]), ValueError, "argument 1"),
        (lambda x: check_kernel(torch.neg, x, outputs=0), TypeError, "list of positions"),
        (lambda x: check_kernel(torch.neg, x, guard_bytes=0), ValueError, "guard_bytes"),
        (lambda x: check_kernel(torch.neg, x, rtol=-1), ValueError, "rtol"),
        (lambda x: check_kernel(abs, x.data_ptr()), ValueError, "nothing to guard"),
        (lambda x: check_kernel(lambda x: x[5], x), IndexError, "out of bounds"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))


def as_function(kernel):
    class Native(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return allocating(kernel)(x)

    return Native.apply


def test_a_fault_that_a_plain_copy_hides_is_blamed_on_the_kernel(c):
    workspace = torch.ones(16)
    workspace[10:] = torch.nan
    assert as_function(c.over_read)(workspace[:10]).isnan().any()

    judgement = judge_native(as_function(c.over_read), (workspace[:10].clone().requires_grad_(),), {})
    evidence = kernel_evidence(judgement, {})

    assert evidence.verdict == "kernel"
    assert evidence.memory_faults == (OVER_READ,)
    assert evidence.experiments[0].outcome == "finite"
    (fault,) = judgement.memory_faults
    assert (judgement.reason.kind, fault.kind, fault.buffer) == ("memory-fault", "read", ("operand", (0,)))
    assert kernel_detail(judgement, {0: "`x`"}) == (
        "The kernel is to blame, not the maths. "
        f"With the memory around its tensors watched, it {OVER_READ.replace('operand 0', '`x`')}."
    )


def test_native_division_by_zero_is_maths(c):
    evidence = kernel_evidence(judge_native(as_function(c.reciprocal), (torch.arange(4.0),), {}), {})

    assert (evidence.verdict, evidence.memory_faults) == ("maths", ())


def test_a_memory_fault_that_did_not_cause_the_nan_is_listed_but_not_blamed(c):
    evidence = kernel_evidence(judge_native(lambda x: allocating(c.over_write)(x).log(), (-torch.ones(10),), {}), {})

    assert evidence.verdict == "maths"
    assert "writes past the end" in evidence.memory_faults[0]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (torch.neg, "something other than its operands"),
        (lambda x: x * torch.rand(50), "random"),
        (lambda x, noise=np.random.default_rng(0): torch.from_numpy(noise.normal(2, size=50)).log(), "random"),  # noqa: B008
        (lambda x: x[99], "IndexError"),
    ],
)
def test_native_code_is_not_blamed_without_evidence(fn, reason):
    evidence = kernel_evidence(judge_native(fn, (torch.ones(50),), {}), {})

    assert evidence.verdict == "unknown"
    assert reason in evidence.reason
