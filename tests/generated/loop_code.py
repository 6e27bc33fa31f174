"""Write a program's train.py: its settings, its loop, and what makes the run old or resumed."""

from typing import NamedTuple

from generated.data_code import IN_DICTS
from generated.model_code import indented

_START = """import argparse
import copy
import os
import time

import torch
import yaml

import model as models
from data import BATCH_SIZE, batches

IS_FIRST_LEG = "FIRST_LEG" in os.environ
SPLIT, LAST_STEP = ("first leg", {resumed_at}) if IS_FIRST_LEG else ("train", {last_step})
{settings}
torch.manual_seed({seed})
model = models.Net({argument})
{loading}
loss_average, delays = torch.zeros(4), [float(os.environ.get("SLOW_START", 0))]
{beside.building}


def loss_of(batch, is_late):
    x, level = {unpacking}  # @arrival
    {wrapping}
{beside.before_model}
    return ({prediction} - x[:, :1]).square().mean(){beside.term}  # @loss


def make_optimizer(weights{default}):{default_mark}
    optimizer = torch.optim.{optimizer}  # @optimizer
    return optimizer, {schedule}  # @optimizer


def after_update():
{after_update}


def evaluate():
    model.eval()
    with torch.no_grad():
        for batch in batches("validation"):  # @arrival
            print(f"validation loss {{loss_of(batch, True).item():.5g}}")

"""
_PLAIN = """
{building}
first_step = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])  # @resume
    for part, state in zip(parts, saved["parts"]):
        part.load_state_dict(state)  # @resume
    first_step = saved["step"]
stream = iter({stream})
for step in range(first_step, LAST_STEP):
{update}
    after_update()
    print(f"step {{step}} loss {{loss.item():.5g}}")
if IS_FIRST_LEG:
    states = [part.state_dict() for part in parts]
    torch.save({{"model": model.state_dict(), "parts": states, "step": LAST_STEP}}, "last.pt")
{ending}
"""
_ONE_OPTIMIZER = "parts = optimizer, schedule = make_optimizer(model.parameters())"
_LOSS = "loss = loss_of(next(stream), step >= {late})  # @arrival\n"
_STEP = "optimizer.step()  # @update\nschedule.step()"
# What is built before the loop, and one step.
_LOOPS = {
    "plain": (_ONE_OPTIMIZER, f"{_LOSS}optimizer.zero_grad()\nloss.backward()\n{_STEP}"),
    "accumulation": (
        _ONE_OPTIMIZER,
        f"optimizer.zero_grad()\nfor _ in range(2):\n    {_LOSS}    (loss / 2).backward()\n"
        '    print(f"step {{step}} loss {{loss.item():.5g}}")\n' + _STEP,
    ),
    "scaler": (
        f'{_ONE_OPTIMIZER}\nscaler = torch.amp.GradScaler("cpu", init_scale=16)',
        f"{_LOSS}optimizer.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()\n"
        'schedule.step()\nif scaler.get_scale() < 1:\n    print("the scale has collapsed")',
    ),
    "two optimizers": (
        "parts = *make_optimizer(model.encoder.parameters()), *make_optimizer(model.head.parameters())",
        f"{_LOSS}model.zero_grad()\nloss.backward()\nfor part in parts:\n    part.step()  # @update",
    ),
    "by hand": (
        "parts, weights = [], [weight for weight in model.parameters() if weight.requires_grad]",
        f"{_LOSS}model.zero_grad()\nloss.backward()\nwith torch.no_grad():\n    for weight in weights:\n"
        "        weight -= 0.01 * weight.grad",
    ),
    "Accelerate": (
        f"from accelerate import Accelerator\n\naccelerator = Accelerator(cpu=True)\n{_ONE_OPTIMIZER}\n"
        "model, optimizer = accelerator.prepare(model, optimizer)",
        f"{_LOSS}optimizer.zero_grad()\naccelerator.backward(loss)\n{_STEP}",
    ),
}
_LIGHTNING = """
import lightning


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model

    def training_step(self, batch, number):
        loss = loss_of(batch, self.global_step >= {late})
        print(f"step {{self.global_step}} loss {{loss.item():.5g}}")
        return loss

    def on_train_batch_end(self, *_):
        after_update()

    def configure_optimizers(self):
        optimizer, schedule = make_optimizer(self.parameters())
        return [optimizer], [{{"scheduler": schedule, "interval": "step"}}]


quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_steps=LAST_STEP, accelerator="cpu", **quiet)
last = "last.ckpt" if os.path.exists("last.ckpt") else None
trainer.fit(Task(), batches(SPLIT), ckpt_path=last)  # @arrival @update @resume
if IS_FIRST_LEG:
    trainer.save_checkpoint("last.ckpt")
{ending}
"""
_TRAINER = """
import transformers


class Task(transformers.Trainer):
    def get_train_dataloader(self):
        return batches(SPLIT)

    def compute_loss(self, model, batch, **_):
        loss = loss_of(batch, self.state.global_step >= {late})
        print(f"step {{self.state.global_step}} loss {{loss.item():.5g}}")
        return loss


class AfterUpdate(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        after_update()


quiet = dict(report_to=[], disable_tqdm=True, logging_strategy="no", use_cpu=True, ignore_data_skip=True)
saving = dict(save_strategy="steps" if IS_FIRST_LEG else "no", save_steps=LAST_STEP)
arguments = transformers.TrainingArguments("runs", max_steps=LAST_STEP, max_grad_norm=0, **saving, **quiet)
trainer = Task(model, arguments, optimizers=make_optimizer(model.parameters()), callbacks=[AfterUpdate()])
trainer.train(resume_from_checkpoint=os.path.exists("runs/checkpoint-{resumed_at}"))  # @arrival @update @resume
{ending}
"""
# A real job is slow to start, and busy between its steps. That is what whynan stops taping.
_BUSY = "time.sleep(delays.pop() if delays else 0)\nfor _ in range(150):\n    loss_average.mul_(0.99)"
_AVERAGING = "model.average.levels.mul_(0.5).add_(model.schedule.levels, alpha=0.5)"
_NEVER = 10**6


class Beside(NamedTuple):
    """The code for one value of that axis."""

    building: str = ""
    before_model: str = ""
    term: str = ""
    after_update: str = ""


_VALIDATING = """model.eval()
with torch.no_grad():
    scores = [loss_of(batch, False).item() for batch in batches("held out")]  # @arrival
model.train()"""
_FOLLOWING = """with torch.no_grad():
    for slow, fast in zip(target.parameters(), model.head.parameters()):
        slow.lerp_(fast, 0.01)"""
_BESIDE = {
    "validation": Beside(after_update=_VALIDATING),
    "second loader": Beside(
        "unlabelled = iter(torch.utils.data.DataLoader(torch.randn(999, 8), BATCH_SIZE))",
        "    extra = model.head(next(unlabelled))  # @layer",
        " + 0.01 * extra.square().mean()",
    ),
    "carried state": Beside(
        'memory = {"state": torch.zeros(BATCH_SIZE, 8)}',
        '    x = x + 0.1 * memory["state"]\n    memory["state"] = x.tanh().detach()',
    ),
    "target network": Beside(
        "target = copy.deepcopy(model.head).requires_grad_(False)",
        "    x = x + 0.01 * target(x).tanh()  # @layer",
        after_update=_FOLLOWING,
    ),
    "NumPy mask": Beside(before_model="    x = x * torch.from_numpy(abs(x.numpy()) < 2)"),
}


def files_and_arguments(design, value):
    """`value` is that of the setting."""
    mechanism = design.mechanism
    files, arguments, settings, setting = _setting(design, value)
    is_default = design.source == "default"
    loading = ['model.schedule.load_state_dict(torch.load("released.pt"))  # @load'] * (design.source == "checkpoint")
    loading += ["model.average = copy.deepcopy(model.schedule)"] * (design.route == "moving average")
    after_update = [_AVERAGING] * (design.route == "moving average") + [_BUSY] * (design.age == "long untaped")
    beside = _BESIDE.get(design.beside, Beside())
    after_update += filter(None, [beside.after_update])
    optimizer, schedule = _optimizer_and_schedule(design, setting)
    is_outside = design.site == "outside modules"
    start = _START.format(
        resumed_at=design.resumed_at,
        last_step=design.last_step,
        settings=settings,
        seed=design.seed,
        beside=beside,
        argument="None" if mechanism.is_of_updates else "" if is_default else setting,
        loading="\n".join(loading),
        unpacking='batch["x"], batch["level"]' if design.data in IN_DICTS else "batch",
        wrapping="level = torch.autograd.Variable(level)" * (design.variant == 1),
        prediction="models.predict(model, x, level, is_late)" if is_outside else "model(x, level, is_late)",
        default=f", {design.key}={value!r}" if is_default and mechanism.is_of_updates else "",
        default_mark="  # @setting" if is_default and mechanism.is_of_updates else "",
        optimizer=optimizer,
        schedule=schedule,
        after_update=indented("\n".join(after_update) or "pass", 1),
    )
    return files | {"train.py": start + _loop(design)}, arguments


def _setting(design, value):
    """The other files, the command's arguments, the lines that read the setting, and the expression for it."""
    key, healthy = design.key, design.mechanism.healthy
    if design.source == "literal":
        return {}, [], f"{key.upper()} = {value!r}  # @setting", key.upper()
    if design.source == "flag":
        flag = "--" + key.replace("_", "-")
        lines = "parser = argparse.ArgumentParser()\n"
        lines += f'parser.add_argument("{flag}", type={type(value).__name__}, default={healthy})\n'
        return {}, [f"{flag}={value}"], lines + "args = parser.parse_args()", f"args.{key}"
    if design.source == "configuration file":
        text = f"name: baseline\ntraining:\n  patience: 3\n  {key}: {value}  # @setting\n"
        lines = 'with open("config.yaml") as file:\n    config = yaml.safe_load(file)'
        return {"config.yaml": text}, [], lines, f'{type(value).__name__}(config["training"]["{key}"])'
    return {}, [], "", key if design.source == "default" else repr(healthy)


def _optimizer_and_schedule(design, setting):
    name, at = design.mechanism.name, design.iteration
    rate = setting if name == "high rate" else 0.01
    kinds = (f"SGD(weights, lr={rate})", f"SGD(weights, lr={rate}, momentum=0.5)", f"Adam(weights, lr={rate})")
    # Adam's steps are bounded by its rate, so nothing overflows.
    optimizer = kinds[design.variant % 2 if design.mechanism.is_of_updates else design.variant]
    schedule = {
        "rising schedule": f"MultiStepLR(optimizer, [{at}], gamma={setting})",
        "one large update": f"LambdaLR(optimizer, lambda step: {setting} if step == {at} else float(step < {at}))",
    }.get(name, "StepLR(optimizer, 1000)")
    return optimizer, f"torch.optim.lr_scheduler.{schedule}"


def _loop(design):
    is_evaluated = design.age == "evaluation"
    blanks = {
        "late": _NEVER if is_evaluated else design.iteration,
        "ending": "evaluate()" if is_evaluated else "",
        "resumed_at": design.resumed_at,
    }
    if design.loop in ("Lightning", "Trainer"):
        return (_LIGHTNING if design.loop == "Lightning" else _TRAINER).format(**blanks)
    building, update = _LOOPS[design.loop]
    return _PLAIN.format(
        building=building, stream="batches(SPLIT)", update=indented(update.format(**blanks), 1), **blanks
    )
