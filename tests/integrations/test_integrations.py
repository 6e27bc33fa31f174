"""Callbacks, threads, compiled code, notebooks and pytest, with the real libraries."""

import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest
import torch
from harness import diagnose, reports_in, run_whynan, write_script
from torch import nn
from torch.utils.data import DataLoader

import whynan
from whynan.session import session


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.sum(1, keepdim=True)


def rows():
    data = torch.rand(12, 4) + 1
    data[9] = 0
    return data


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_callback_raises_with_the_users_names_and_steps():
    lightning = pytest.importorskip("lightning")
    from whynan.integrations.lightning import WhynanCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(Normalise(), nn.Linear(4, 1))

        def training_step(self, batch, index):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, task = WhynanCallback(incident=False, fix_seconds=0), Task()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    with pytest.raises(whynan.Fault) as fault:
        trainer.fit(task, DataLoader(rows(), 2))
    report = fault.value.report
    assert (report.birth.module, report.step, report.samples[0].dataset_index) == ("net.0", trainer.global_step, 9)
    assert all(parameter.isfinite().all() for parameter in task.parameters())
    assert not session.is_watching()


@pytest.mark.filterwarnings("ignore")
def test_the_transformers_callback_raises_with_the_users_names_and_steps(tmp_path):
    transformers = pytest.importorskip("transformers")
    from whynan.integrations.transformers import WhynanCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(Normalise(), nn.Linear(4, 1))

        def forward(self, x):
            return {"loss": self.net(x).mean()}

    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, report_to=[]
    )
    callbacks = [WhynanCallback(incident=False, fix_seconds=0)]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"x": x} for x in rows()], callbacks=callbacks)
    with pytest.raises(whynan.Fault) as fault:
        trainer.train()
    report = fault.value.report
    assert (report.birth.module, report.step) == ("net.0", trainer.state.global_step)
    assert report.samples[0].dataset_index == 9
    assert not session.is_watching()


FRAMEWORK_SCRIPT = """\
import torch
from torch import nn
class Model({base}):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
        nn.init.ones_(self.net.weight)
    def forward(self, x):
        return {{"loss": self.net(x).float().mean() * 1e-38}}
    def training_step(self, batch, index):
        return self(**batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-9)
# Finite in float32, and rounded up to infinity in bfloat16.
items = [{{"x": torch.tensor([3.4e38, 0, 0, 0])}}]
"""
FRAMEWORKS = {
    "lightning": (
        'Trainer(precision="32-true")',
        """
        quiet = dict(accelerator="cpu", max_epochs=1, barebones=True)
        lightning.Trainer(precision="bf16-mixed", **quiet).fit(Model(), torch.utils.data.DataLoader(items))
        """,
    ),
    "transformers": (
        "TrainingArguments(fp16=False, bf16=False)",
        """
        arguments = transformers.TrainingArguments(bf16=True, use_cpu=True, report_to=[], save_strategy="no")
        transformers.Trainer(Model(), arguments, train_dataset=items).train()
        """,
    ),
    "accelerate": (
        'Accelerator(mixed_precision="no")',
        """
        accelerator, model = accelerate.Accelerator(mixed_precision="bf16", cpu=True), Model()
        model, optimizer = accelerator.prepare(model, model.configure_optimizers())
        accelerator.backward(model(**items[0])["loss"])
        optimizer.step()
        """,
    ),
}


@pytest.mark.parametrize("library", FRAMEWORKS)
def test_a_wider_dtype_is_offered_as_the_frameworks_own_setting(library, tmp_path):
    pytest.importorskip(library)
    setting, training = FRAMEWORKS[library]
    model = FRAMEWORK_SCRIPT.format(base="lightning.LightningModule" if library == "lightning" else "nn.Module")
    write_script(tmp_path, f"import {library}\n{model}{textwrap.dedent(training)}")
    done = run_whynan("train.py", cwd=tmp_path)
    (fix,) = (fix for fix in reports_in(tmp_path)[0]["fixes"] if fix["summary"] == f"float32: {setting}")
    assert fix["helped"] and fix["edits"] and fix["summary"] in done.stderr
    assert "autocasts to bfloat16" in " ".join(done.stderr.split())


class Root(nn.Module):
    def forward(self, x):
        return x.square().sum(1).sqrt()


class Replicated(nn.Module):
    """What `nn.DataParallel` does with several devices: a thread for each part of the batch."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        results = {}

        def work(index, part):
            results[index] = self.module(part)

        threads = [threading.Thread(target=work, args=pair) for pair in enumerate(x.chunk(2))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat([results[0], results[1]])


@pytest.mark.parametrize(
    ("last", "phase", "expression"),
    [(Normalise, "forward", "x / x.sum(1, keepdim=True)"), (Root, "backward", "x.square().sum(1).sqrt()")],
)
def test_a_birth_on_a_replicas_thread(last, phase, expression):
    model = Replicated(nn.Sequential(nn.Linear(4, 4, bias=False), last()))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def block():
        for x in rows().split(6):
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()

    report = diagnose(block)
    assert (report.step, report.phase, report.birth.expression, report.birth.module) == (
        1,
        phase,
        expression,
        "module.1",
    )
    assert [sample.position for sample in report.samples] == [3]


@pytest.mark.filterwarnings("ignore")
def test_a_whole_compiled_step_is_caught_and_diagnosed():
    torch.compiler.reset()
    model = nn.Sequential(Normalise(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def block():
        compiled = torch.compile(step, backend="eager")
        for x in rows().split(4):
            compiled(x)

    report = diagnose(block)
    assert (report.step, report.birth.module, report.cause) == (2, "0", "zero-division")
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_fault_that_only_compiled_code_shows_is_reported_as_that():
    def miscompile(graph, _):
        return lambda *inputs: [output * torch.nan for output in graph(*inputs)]

    def block():
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.compile(model, backend=miscompile, fullgraph=True)(torch.rand(2, 4)).mean().backward()
        optimizer.step()

    report = diagnose(block)
    assert (report.cause, report.summary, report.replay) == ("unknown", "only the compiled code shows it", "vanished")


def test_a_nan_that_does_not_recur_is_a_finding():
    noise = iter([torch.nan, 1.0, 1.0])

    class Flaky(nn.Linear):
        def forward(self, x):
            return super().forward(x) * next(noise)

    def block():
        model = Flaky(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        output = model(torch.ones(3, 2))
        output.mean().backward()
        optimizer.step()

    report = diagnose(block)
    assert (report.summary, report.birth.expression) == ("it does not recur", "model(torch.ones(3, 2))")
    assert report.pattern.bad == 6


TRAINING = """\
import torch
weight = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
weight.log().sum().backward()
optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_cell_magic_in_a_real_kernel(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    sources = ["%load_ext whynan", "%%whynan --fix-seconds 0\n" + TRAINING, "%%whynan\nweight.tolist()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    page, error = notebook.cells[1].outputs
    assert "weight.log()" in page.data["text/html"]
    assert (error.ename, "log(0)" in error.evalue, "^^^" in error.evalue) == ("Fault", True, True)
    assert notebook.cells[2].outputs[0].data["text/plain"] == "[0.0, 0.0]"


@pytest.mark.parametrize("line", ["--on-fault retry", "--fix-seconds soon", "--out 'unclosed"])
def test_a_bad_option_of_the_cell_magic_is_a_usage_error(line):
    errors = pytest.importorskip("IPython.core.error")
    magics = []
    whynan.load_ipython_extension(SimpleNamespace(register_magic_function=lambda magic, kind: magics.append(magic)))
    with pytest.raises(errors.UsageError, match="%%whynan: "):
        magics[0](line, "pass")


@pytest.mark.slow
def test_the_pytest_flag_fails_the_test_that_goes_nan_with_its_report(tmp_path):
    body = "".join(f"    {line}\n" for line in TRAINING.splitlines())
    write_script(
        tmp_path,
        f"import pytest\ndef test_bad():\n{body}"
        f"@pytest.mark.no_whynan\ndef test_meant():\n{body}def test_fine(): pass\n",
        "test_it.py",
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "--whynan"], cwd=tmp_path, text=True, capture_output=True)
    assert "1 failed, 2 passed" in done.stdout
    assert "went Inf in the forward pass: log(0)" in done.stdout


def test_the_plugin_declares_no_hook_that_an_old_pluggy_refuses():
    """Every pytest loads it, and pluggy 1.0 knows no `wrapper`."""
    from whynan.integrations import pytest_plugin

    hooks = [
        getattr(value, "pytest_impl", {}) for name, value in vars(pytest_plugin).items() if name.startswith("pytest_")
    ]
    assert hooks == [{}, {}]
