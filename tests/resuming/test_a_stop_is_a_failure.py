"""Everything around a stopped job sees a failure."""

import json

import pytest
from harness import reports_in, run_whynan, write_script

LOOP = """
import torch
net = torch.nn.Linear(2, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(5):
    opt.zero_grad(), (net(torch.ones(2)) / (step != 2)).backward(), opt.step()
"""


def fail(folder, source, *flags, **variables):
    write_script(folder, source)
    done = run_whynan("--fix-seconds=0", *flags, "train.py", cwd=folder, variables=variables)
    assert done.returncode == 3, done.stderr
    return done


def test_the_scripts_hooks_and_log_file_hear_of_it(tmp_path):
    hooks = """
import logging, sys
logging.getLogger("job").addHandler(logging.FileHandler("job.log"))
import torch
real_exit, real_hook = sys.exit, sys.excepthook
sys.exit = lambda status: (print("exit", status), real_exit(status))
sys.excepthook = lambda *error: (print("hook", error[1]), real_hook(*error))
"""
    done = fail(tmp_path, hooks + LOOP)
    assert done.stdout.splitlines()[0] == "exit 3" and done.stdout.splitlines()[1].startswith("hook step 2 went Inf")
    assert (tmp_path / "job.log").read_text().startswith("whynan: step 2 went Inf in the forward pass")
    assert done.stderr.splitlines()[-1].startswith("Next: ")


@pytest.mark.slow
def test_mlflow_calls_the_run_failed(tmp_path):
    pytest.importorskip("mlflow")
    variables = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    fail(tmp_path, "import mlflow\nmlflow.start_run()" + LOOP, **variables)
    (description,) = tmp_path.glob("mlruns/0/*/meta.yaml")
    assert "status: 4" in description.read_text()


@pytest.mark.slow
def test_wandb_records_a_status_other_than_0(tmp_path):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
    }
    fail(tmp_path, "import wandb\nwandb.init()" + LOOP, **variables)
    data, statuses = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()[7:], []
    # LevelDB's log: a checksum, a length and a kind before each record.
    while len(data) >= 7 and (length := int.from_bytes(data[4:6], "little")):
        record = records.Record.FromString(data[7 : 7 + length])
        statuses += [record.exit.exit_code] if record.HasField("exit") else []
        data = data[7 + length :]
    assert statuses and 0 not in statuses


def test_lightning_tells_its_callbacks(tmp_path):
    source = """
import lightning, torch
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
    def training_step(self, batch, number):
        return self.net(batch).sum() / (number != 2)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
class Listener(lightning.Callback):
    def on_exception(self, trainer, task, error):
        print("heard", trainer.state.status.value)
trainer = lightning.Trainer(callbacks=[Listener()], accelerator="cpu", max_epochs=1, logger=False)
trainer.fit(Task(), torch.ones(5, 2))
"""
    assert "heard interrupted" in fail(tmp_path, source).stdout


def test_the_skipped_items_survive_a_sigterm(tmp_path):
    source = """
        import os, signal, torch
        net = torch.nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        rows = [{"x": torch.ones(2) * (at % 4 != 1), "id": f"case_{at}"} for at in range(12)]
        for batch in torch.utils.data.DataLoader(rows, 2):
            opt.zero_grad(), net(batch["x"].log()).sum().backward(), opt.step()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    write_script(tmp_path, source)
    assert run_whynan("--fix-seconds=0", "--on-fault=skip", "train.py", cwd=tmp_path).returncode == -15
    (report,) = reports_in(tmp_path)
    assert (report["skipped_items"], report["skipped_names"]) == ([1, 5, 9], ["case_1", "case_5", "case_9"])
    assert json.loads(run_whynan("show", "--json", cwd=tmp_path).stdout)["occurrences"] == 3
