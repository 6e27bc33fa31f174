"""Whatever a healthy program does, it does the same when watched, and the watcher keeps up with it."""

import contextlib
import copy
import gc
import inspect
import io
import pickle
import random
import sys
import threading
import warnings
import weakref

import numpy
import pytest
import torch
from harness import needs_torchscript
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import whynan
from whynan.backend import torch_compat

pytestmark = pytest.mark.filterwarnings("ignore")


def watch():
    return whynan.watch(incident=False, fix_seconds=0)


@pytest.fixture(autouse=True)
def _watcher_stays_silent(capsys):
    """A watcher that has stepped aside is transparent too, and would pass everything here."""
    yield
    assert "whynan:" not in capsys.readouterr().err


def bits(tensor):
    values = tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    return str(tensor.dtype), str(tensor.shape), tensor.requires_grad, values.numpy().tobytes()


def outcome(program, context):
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed, context:
        result = program()
    states = torch.get_rng_state(), random.random(), numpy.random.random()
    return tree_map_only(torch.Tensor, bits, (result, states, printed.getvalue()))


def assert_unchanged(program):
    assert outcome(program, watch()) == outcome(program, contextlib.nullcontext())


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))


def train(model, forward=None, inputs=lambda: torch.randn(6, 4), steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (forward or model)(inputs()).abs().pow(2).mean()
        loss.backward()
        optimizer.step()
        print(loss)
    return list(model.state_dict().values())


def assert_still_catches_a_fault():
    model = nn.Linear(4, 2)
    train(model, inputs=lambda: torch.zeros(6, 4) / 0, steps=1)
    pytest.fail("the NaN was missed")


@pytest.mark.parametrize("threads", [1, 3])
def test_weights_random_state_and_output_are_bit_identical(threads):
    def program():
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout2d(), nn.Flatten(), nn.Linear(7200, 5))
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        scaler = torch.amp.GradScaler("cpu")
        data = TensorDataset(torch.rand(48, 3, 32, 32), torch.randint(5, (48,)))
        for images, labels in DataLoader(data, batch_size=16, shuffle=True):
            images *= random.random() + numpy.random.random()
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = functional.cross_entropy(model(images + torch.randn_like(images)), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            print(loss, nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            average.update_parameters(model)
        with torch.no_grad():
            return model.eval()(images), model.state_dict(), average.state_dict(), optimizer.state_dict()

    torch.set_num_threads(threads)
    try:
        assert_unchanged(program)
    finally:
        torch.set_num_threads(1)


def test_a_closure_runs_as_often_and_gives_the_same_weights():
    def program():
        model, inputs = nn.Linear(4, 1), torch.randn(8, 4)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = model(inputs).cosh().mean()
            loss.backward()
            print(loss.item())
            return loss

        return optimizer.step(closure), optimizer.step(closure=closure), model.state_dict()

    assert_unchanged(program)


def test_hand_written_updates_and_double_backward_are_unchanged():
    def program():
        weight = torch.randn(4, 2, requires_grad=True)
        for _ in range(3):
            inputs = torch.randn(6, 4, requires_grad=True)
            (slope,) = torch.autograd.grad((inputs @ weight).tanh().sum(), inputs, create_graph=True)
            slope.square().sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad.zero_()
        return weight, weight._version

    assert_unchanged(program)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_unchanged(reentrant):
    def program():
        model = small_model()
        return train(
            model,
            lambda x: checkpoint(lambda y: model(y * 2).sin(), x, use_reentrant=reentrant),
            lambda: torch.randn(6, 4, requires_grad=True),
        )

    assert_unchanged(program)


def test_a_model_pickles_to_the_same_bytes_and_deep_copies():
    def program():
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer=optimizer)
        torch.save((model, optimizer), saved := io.BytesIO())
        loaded, _ = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        copies = loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
        return saved.getvalue(), [train(other) for other in copies]

    assert_unchanged(program)


def test_the_functions_that_are_hooked_still_pickle():
    functions = lambda: [torch.load, nn.utils.clip_grad_norm_, nn.Module.zero_grad, torch.func.functional_call]  # noqa: E731
    assert_unchanged(lambda: [pickle.loads(pickle.dumps(function)).__name__ for function in functions()])


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def exported(model, strict):
    return torch.export.export(model, (torch.randn(6, 4),), strict=strict).module()


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.script(model), id="script", marks=needs_torchscript),
        pytest.param(
            lambda model: torch.jit.trace(model, torch.randn(6, 4), check_trace=False),
            id="trace",
            marks=needs_torchscript,
        ),
        pytest.param(torch.fx.symbolic_trace, id="fx"),
        pytest.param(lambda model: exported(model, strict=False), id="export"),
        pytest.param(lambda model: exported(model, strict=True), id="strict-export"),
    ],
)
def test_a_trained_model_converts_and_trains_on(convert):
    def program():
        model = small_model()
        train(model)
        converted = convert(model)
        code = converted.code if isinstance(converted, torch.fx.GraphModule) else None
        return code, train(converted)

    assert_unchanged(program)


@needs_torchscript
def test_tracing_a_function_records_none_of_the_watchers_operators():
    from torch.fx.experimental.proxy_tensor import make_fx

    def program():
        model = small_model().eval().requires_grad_(False)

        def function(x):
            with torch.no_grad():
                return model(x.mul_(2)).relu()

        traced = torch.jit.trace(function, torch.randn(6, 4), check_trace=False)
        return [node.kind() for node in traced.graph.nodes()], make_fx(function)(torch.randn(6, 4)).code

    assert_unchanged(program)


@needs_torchscript
def test_a_scripted_function_is_unchanged():
    def swish(x):
        return x * functional.gelu(x)

    def program():
        model, scripted = small_model(), torch.jit.script(swish)
        return train(model, lambda x: scripted(model(x)))

    assert_unchanged(program)


class WithAutocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()


class WithAttributeWrites(nn.Sequential):
    def forward(self, x):
        self.last = super().forward(x)
        self[1].running_mean = self[1].running_mean * 0.5
        return self.last


class WithCustomFunction(nn.Sequential):
    def forward(self, x):
        return Doubling.apply(super().forward(x))


class WithModuleMadeInside(nn.Sequential):
    def forward(self, x):
        return nn.Softmax(dim=1)(super().forward(x))


class WithFunctionalCall(nn.Sequential):
    def forward(self, x):
        return torch.func.functional_call(self[0], {"weight": self[0].weight * 2}, (x,))


class WithGraphBreak(nn.Sequential):
    def forward(self, x):
        x = x.sin()
        print("between graphs")
        with torch.autocast("cpu"):
            self.last = super().forward(x)
            print("under autocast")
            return self.last.float().cos()


def assert_compiles_alike(program):
    """`program` is given a `compile`. The graphs have to match, in number and in size."""

    def counted():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        graphs = []

        def backend(graph, inputs):
            graphs.append([node.op for node in graph.graph.nodes])
            return graph.forward

        result = program(lambda target, **options: torch.compile(target, **{"backend": backend, **options}))
        counters = torch._dynamo.utils.counters
        assert counters["stats"]["unique_graphs"]
        return graphs, counters["stats"]["unique_graphs"], result

    assert_unchanged(counted)


@pytest.mark.parametrize(
    "kind",
    [nn.Sequential, WithAutocast, WithAttributeWrites, WithCustomFunction, WithModuleMadeInside, WithFunctionalCall],
)
def test_a_model_compiles_to_the_same_full_graph(kind):
    def program(compile):
        model = kind(*small_model())
        return train(model, compile(model, fullgraph=True))

    assert_compiles_alike(program)


def test_graph_breaks_fall_where_they_did():
    def program(compile):
        model = WithGraphBreak(*small_model())
        return train(model, compile(model))

    assert_compiles_alike(program)


def test_a_compiled_function_recompiles_as_often():
    def program(compile):
        model, sizes = small_model(), iter([6, 6, 7, 8])
        forward = compile(lambda x: model(x).tanh(), backend="aot_eager", fullgraph=True)
        return train(model, forward, lambda: torch.randn(next(sizes), 4), steps=4)

    assert_compiles_alike(program)


def test_a_module_compiled_in_place_is_unchanged():
    def program(compile):
        model = WithAutocast(*small_model())
        model.compile(backend="eager", fullgraph=True)
        return train(model)

    assert_compiles_alike(program)


def test_a_whole_compiled_step_has_the_same_graphs():
    def program(compile):
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @compile
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        for _ in range(3):
            step(torch.randn(6, 4))
        return model.state_dict()

    assert_compiles_alike(program)


@pytest.mark.parametrize("call", ["zero_grad", "scaler", "cast", "load_state_dict", "loader", "nested break"])
def test_hooked_methods_can_be_called_from_compiled_code(call):
    def program(compile):
        model = nn.Sequential(WithGraphBreak(nn.Linear(4, 2))) if call == "nested break" else nn.Linear(4, 2)
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        loader, state = DataLoader(torch.randn(2, 4), batch_size=2), model.state_dict()

        @compile
        def step(x):
            if call == "zero_grad":
                model.zero_grad()
            elif call == "cast":
                model.float()
            elif call == "load_state_dict":
                model.load_state_dict(state)
            elif call == "loader":
                x = x + next(iter(loader)).sum()
            loss = model(x).square().mean()
            if call == "scaler":
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            return loss

        return [step(torch.randn(6, 4)) for _ in range(2)], model.state_dict()

    assert_compiles_alike(program)


def test_a_function_compiled_before_the_block_is_not_compiled_again():
    graphs, model = [], WithAutocast(*small_model())
    torch.compiler.reset()
    forward = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    train(model, forward)
    with watch():
        train(model, forward)
    train(model, forward)
    # Newer compilers guard on the code of `Module.__call__`, so the block has a graph of its own.
    assert len(graphs) <= (2 if torch.__version__ >= "2.15" else 1)


def test_a_subclass_hears_the_same_calls():
    def program():
        heard = []

        class Listening(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                heard.append(func.__name__)
                return super().__torch_function__(func, types, args, kwargs)

        model = small_model()
        weights = train(model, inputs=lambda: torch.randn(6, 4).as_subclass(Listening))
        return weights, [name for name in heard if name in ("linear", "mean", "backward", "__repr__")]

    assert_unchanged(program)


def test_a_subclass_that_knows_few_functions_is_asked_for_no_other():
    class Narrow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is not functional.linear:
                return NotImplemented
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    assert_unchanged(lambda: train(small_model(), inputs=lambda: torch.randn(6, 4).as_subclass(Narrow)))


def test_a_wrapper_subclass_trains():
    def program():
        model = nn.Linear(4, 2, bias=False)
        model.weight = nn.Parameter(TwoTensor(torch.randn(2, 4), torch.randn(2, 4)))
        (weight,) = train(model)
        return weight.a, weight.b

    assert_unchanged(program)


def test_sparse_gradients_inputs_and_buffers_train():
    def program():
        table = nn.Embedding(10, 4, sparse=True)
        table.register_buffer("links", torch.eye(6).to_sparse())
        rows = torch.eye(6).to_sparse_csr()
        optimizer = torch.optim.SparseAdam(table.parameters())
        forward = lambda x: rows @ torch.sparse.mm(table.links, table(x))  # noqa: E731
        return train(table, forward, lambda: torch.randint(10, (6,)), optimizer=optimizer)[0]

    assert_unchanged(program)


def test_complex_weights_and_conjugate_views_train():
    def program():
        model = nn.Linear(4, 2, dtype=torch.complex64)
        model.register_buffer("phase", torch.randn(2, dtype=torch.complex64).conj())
        forward = lambda x: model(x.conj()) * model.phase  # noqa: E731
        return train(model, forward, lambda: torch.fft.fft(torch.randn(6, 4)))

    assert_unchanged(program)


def test_a_meta_model_steps_and_then_trains_for_real():
    def program():
        with torch.device("meta"):
            model = small_model()
            # The Adam of an older torch cannot step on the meta device.
            train(model, optimizer=torch.optim.SGD(model.parameters()) if torch.__version__ < "2.13" else None)
        model.to_empty(device="cpu")
        for layer in (model[0], model[1], model[4]):
            layer.reset_parameters()
        return train(model)

    assert_unchanged(program)


def test_fake_tensors_step():
    from torch._subclasses.fake_tensor import FakeTensorMode

    def program():
        with FakeTensorMode():
            return [tuple(tensor.shape) for tensor in train(small_model())]

    assert_unchanged(program)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors_train(layout):
    def program():
        model = nn.Linear(4, 2)
        inputs = lambda: torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)  # noqa: E731
        return train(model, lambda x: model(x).to_padded_tensor(0.0), inputs)

    assert_unchanged(program)


def test_inference_tensors_come_and_go():
    def program():
        student = small_model()
        with torch.inference_mode():
            teacher = small_model()

        def inputs():
            with torch.inference_mode():
                x = torch.randn(6, 4).mul_(2)
                print(teacher(x), student.eval()(x).sum().item())
            student.train()
            return x.clone()

        return train(student, inputs=inputs)

    assert_unchanged(program)


def test_quantized_and_float8_models_run():
    def program():
        model = torch.ao.quantization.quantize_dynamic(small_model().eval())
        model.register_buffer("narrow", torch.ones(3).to(torch.float8_e4m3fn))
        with torch.no_grad():
            return [model(torch.randn(6, 4)) for _ in range(40)]

    assert_unchanged(program)


def test_lazy_modules_train():
    assert_unchanged(lambda: train(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))))


def test_function_transforms_are_unchanged():
    def program():
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        weights, x = dict(model.named_parameters()), torch.randn(6, 4)
        loss = lambda weights, x: Doubling.apply(torch.func.functional_call(model, weights, (x,))).sum()  # noqa: E731
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        hessian = torch.func.hessian(lambda x: model(x).sum())(x[0])
        with torch.no_grad():
            mapped = torch.vmap(model)(x), torch.func.functionalize(lambda x: model(x.clone().add_(1)))(x)
        return per_sample, hessian, mapped, train(model, torch.vmap(torch.func.jacrev(model)))

    assert_unchanged(program)


def test_forward_mode_differentiation_is_unchanged():
    from torch.autograd import forward_ad

    def program():
        model = small_model()
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(torch.randn(6, 4), torch.ones(6, 4)))))

    assert_unchanged(program)


def test_tensors_that_the_tape_has_seen_can_be_swapped():
    def program():
        model = small_model()
        train(model)
        first, second = torch.randn(3) * 2, torch.randn(4) + model[0].weight.detach()[0].clone()
        torch.utils.swap_tensors(first, second)
        return first, second

    assert_unchanged(program)


def test_a_module_that_swaps_its_tensors_casts_and_loads():
    def program():
        model = small_model()
        train(model)
        model.double()
        model.load_state_dict(small_model().double().state_dict())
        return train(model, inputs=lambda: torch.randn(6, 4).double())

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_unchanged(program)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_a_users_function_mode_hears_the_same_calls():
    class Listening(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            print(func.__name__)
            return func(*args, **(kwargs or {}))

    def program():
        model = small_model()
        with Listening():
            return train(model)

    assert_unchanged(program)


def test_a_users_dispatch_mode_changes_the_same_results():
    class Halving(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result / 2 if func is torch.ops.aten.addmm.default else result

    def program():
        model = small_model()
        with Halving():
            return train(model)

    assert_unchanged(program)


def test_counted_flops_are_the_same():
    from torch.utils.flop_counter import FlopCounterMode

    def program():
        model = small_model()
        with FlopCounterMode(display=False) as counter:
            train(model)
        return counter.get_total_flops()

    assert_unchanged(program)


@pytest.fixture
def own_default_device(monkeypatch):
    """After `set_default_device(None)`, torch 2.6's `get_default_device` raises for the rest of the process."""
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())


@pytest.mark.usefixtures("own_default_device")
def test_a_default_device_applies_inside_modules_and_the_watch_goes_on():
    class Making(nn.Module):
        def forward(self):
            return torch.zeros(1).device.type

    devices = []
    with pytest.raises(whynan.Fault), watch():
        with torch.device("meta"):
            devices.append(Making()())
        torch.set_default_device("meta")
        try:
            devices += [Making()(), torch.zeros(1).device.type]
        finally:
            torch.set_default_device(None)
        devices.append(Making()())
        assert_still_catches_a_fault()
    assert devices == ["meta", "meta", "meta", "cpu"]


@pytest.mark.usefixtures("own_default_device")
def test_a_default_device_set_before_the_block_can_be_unset_inside_it():
    torch.set_default_device("cpu")
    try:
        with watch():
            train(small_model())
            torch.set_default_device(None)
            train(small_model())
    finally:
        torch.set_default_device(None)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_transformer_encoder_keeps_its_fast_path():
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
        padding = torch.arange(5) >= torch.tensor([[3], [5]])
        with torch.no_grad():
            output = encoder(torch.randn(2, 5, 8), src_key_padding_mask=padding)
        # Only the fast path leaves zeros under the padding.
        assert not output[padding].any()
        return output

    assert_unchanged(program)


@pytest.mark.parametrize(
    "form", [list, iter, lambda tensors: filter(torch.is_tensor, tensors), lambda ts: (t for t in ts)]
)
@pytest.mark.parametrize("by_name", [False, True])
def test_clipping_takes_any_iterable_whole_or_in_two_halves(form, by_name):
    def call(function, name, tensors, *rest):
        keys = ("max_norm", "total_norm")
        named = {name: form(tensors), **dict(zip(keys, rest, strict=False))}
        return function(**named) if by_name else function(form(tensors), *rest)

    def program():
        model = nn.Linear(4, 2)
        parameters = list(model.parameters())
        model(torch.randn(3, 4)).sum().backward()
        whole = call(nn.utils.clip_grad_norm_, "parameters", parameters, 0.5)
        norm = call(nn.utils.get_total_norm, "tensors", [parameter.grad for parameter in parameters])
        call(nn.utils.clip_grads_with_norm_, "parameters", parameters, 0.1, norm)
        return whole, norm, [parameter.grad for parameter in parameters]

    assert_unchanged(program)


@pytest.mark.parametrize("is_training", [False, True])
def test_attention_that_is_called_directly_is_unchanged_and_leaves_no_profiler(is_training):
    def program():
        attention, x = nn.MultiheadAttention(8, 2, batch_first=True).train(is_training), torch.randn(2, 5, 8)
        with torch.no_grad():
            # Only the first is self-attention, and gets as far as the question.
            results = attention.forward(x, x, x), attention.forward(x, x + 1, x)
        assert sys.getprofile() is None
        return results

    assert_unchanged(program)


def test_a_forward_that_is_called_directly_keeps_the_fast_path():
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
        with torch.no_grad():
            return encoder.forward(
                torch.randn(2, 5, 8), src_key_padding_mask=torch.arange(5) >= torch.tensor([[3], [5]])
            )

    assert_unchanged(program)


def test_higher_order_operators_are_unchanged():
    from torch.nn.attention.flex_attention import flex_attention

    def program():
        torch.compiler.reset()
        query = torch.randn(1, 2, 8, 16)
        attended = flex_attention(query, query, query, score_mod=lambda score, b, h, i, j: score + (i - j))
        return attended, torch.cond(query.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (query,))

    assert_unchanged(program)


def test_threads_that_train_in_turn_get_the_same_weights():
    def program():
        results = []
        for _ in range(2):
            thread = threading.Thread(target=lambda: results.append(train(small_model())))
            thread.start()
            thread.join()
            results.append(train(small_model()))
        assert len(results) == 4
        return results

    assert_unchanged(program)


def test_gradients_that_another_thread_is_writing_are_never_read():
    """Backward writes `.grad` without the GIL, so a read from here would now and then crash the process."""
    readers = set()

    class Listening(torch.optim.SGD):
        def __getattribute__(self, name):
            if name == "param_groups":
                readers.add(threading.current_thread())
            return super().__getattribute__(name)

    def work():
        model = nn.Linear(4, 2)
        optimizer = Listening(model.parameters())
        train(model, optimizer=optimizer)
        has_trained.set()
        may_end.wait()

    has_trained, may_end, thread = threading.Event(), threading.Event(), threading.Thread(target=work)
    with watch():
        thread.start()
        try:
            assert has_trained.wait(60)
            train(small_model())
        finally:
            may_end.set()
            thread.join()
    assert readers == {thread}


def test_a_fault_is_caught_after_a_step_that_raised():
    with pytest.raises(whynan.Fault), watch():
        table = nn.Embedding(4, 2, sparse=True)
        with pytest.raises(RuntimeError, match="sparse"):
            train(table, inputs=lambda: torch.tensor([1]))
        assert_still_catches_a_fault()


@pytest.mark.xfail(strict=True, reason="outside modules, Python takes the watcher for the source of a warning")
def test_a_warning_names_the_users_line():
    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            functional.mse_loss(torch.ones(3, 1), torch.ones(3))
            torch.tensor(torch.ones(3))
        return [(warning.filename, warning.lineno) for warning in caught]

    assert_unchanged(program)


@pytest.mark.parametrize("ending", ["step", "backward", "evaluation", "clipping"])
def test_a_deleted_model_is_freed(ending):
    with watch():
        model = nn.Sequential(nn.Linear(4, 1200), nn.BatchNorm1d(1200), nn.Linear(1200, 1200))
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer=optimizer)
        with torch.set_grad_enabled(ending != "evaluation"):
            loss = None if ending == "step" else model(torch.randn(6, 4)).sum()
        if ending in ("backward", "clipping"):
            loss.backward()
        if ending == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        references = [weakref.ref(held) for held in (model, optimizer, model[2].weight.untyped_storage())]
        del model, optimizer, loss
        gc.collect()
        assert [reference() is None for reference in references] == [True] * 3


def test_signatures_read_as_before():
    def program():
        hooked = [torch.load, DataLoader.__init__, nn.Module.load_state_dict, nn.utils.clip_grad_norm_]
        if not torch_compat.IS_APPLY_NATIVE:  # A native method has no signature to keep.
            hooked.append(Doubling.apply)
        return [(str(inspect.signature(function)), function.__doc__) for function in hooked]

    assert_unchanged(program)


def state_of_torch():
    from torch.nn.modules import module
    from torch.optim import optimizer

    modules = torch, torch.utils, torch.func, nn.utils, nn.utils.clip_grad, torch.utils.data.dataloader
    classes = [
        *(nn.Module, torch.Tensor, torch.optim.Optimizer, torch.amp.GradScaler, DataLoader, torch.cuda.CUDAGraph),
        *(torch.utils.data.dataloader._BaseDataLoaderIter, torch._dynamo.eval_frame._TorchDynamoContext),
        *torch.autograd.Function.__mro__,
    ]
    return {
        **{(owner, name): id(value) for owner in (*modules, *classes) for name, value in vars(owner).items()},
        "modes": torch.overrides._get_current_function_mode_stack(),
        "step hooks": [*optimizer._global_optimizer_pre_hooks, *optimizer._global_optimizer_post_hooks],
        "module hooks": [*module._global_module_registration_hooks],
        "finders": [*sys.meta_path],
        "numpy": (numpy.geterr(), numpy.geterrcall()),
        "flags": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled()),
    }


@pytest.mark.parametrize("ending", ["healthy", "error", "fault", "nested"])
def test_torch_is_as_before_once_the_block_ends(ending):
    def block():
        with contextlib.suppress(whynan.Fault, ZeroDivisionError), watch():
            train(small_model())
            if ending == "nested":
                with watch():
                    train(small_model())
            elif ending == "error":
                raise ZeroDivisionError
            elif ending == "fault":
                assert_still_catches_a_fault()

    # torch patches parts of itself when its compiler first runs.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    train(small_model())
    before = state_of_torch()
    block()
    after = state_of_torch()
    assert [key for key in before if after.get(key) != before[key]] == []
    assert [key for key in after.keys() - before.keys() if isinstance(key[0], type)] == []


@needs_torchscript
def test_transforms_and_scripted_functions_still_compile_whole_and_trace():
    def program():
        torch.compiler.reset()
        x, scripted = torch.randn(3, 4), torch.jit.script(_doubled_cosine)
        slopes = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))
        compiled = torch.compile(lambda y: slopes(y) + scripted(y), backend="aot_eager", fullgraph=True)
        return compiled(x), slopes(x), scripted(x=x), torch.jit.trace(lambda y: scripted(y) + 1, x)(x)

    assert_unchanged(program)


def _doubled_cosine(x: torch.Tensor) -> torch.Tensor:
    return 2 * x.cos()


def test_a_subclass_of_parameter_is_built_as_usual():
    class Tagged(nn.Parameter):
        def __new__(cls, data, tag):
            parameter = super().__new__(cls, data, requires_grad=False)
            parameter.tag = tag
            return parameter

    def program():
        tagged = Tagged(torch.randn(2) * 2, "frozen")
        return tagged, tagged.tag, type(tagged).__name__, nn.Parameter(), nn.Parameter(data=torch.ones(1))

    assert_unchanged(program)
