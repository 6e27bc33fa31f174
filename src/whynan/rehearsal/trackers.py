"""Turn off what would send a rehearsal to an experiment tracker or to the Hub, since no layer can undo an upload."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from whynan.rehearsal.hooks import Hook

_HUB_CHANGES = """create_branch create_tag delete_branch delete_tag delete_repo move_repo update_repo_settings
update_repo_visibility super_squash_history preupload_lfs_files upload_large_folder"""
_HUB_COMMITS = "create_commit upload_file upload_folder delete_file delete_files delete_folder"
# The calls by which a model logs to a run that is already open.
_LOGGING_CALLS = {
    "wandb": "sdk.wandb_run.Run.log sdk.wandb_run.Run._log",
    "mlflow": "log_metric log_metrics MlflowClient.log_metric MlflowClient.log_batch MlflowClient.log_artifact",
    "comet_ml": "CometExperiment.log_metric CometExperiment.log_metrics CometExperiment.log_image",
    "neptune": "handler.Handler.append handler.Handler.extend handler.Handler.log handler.Handler.upload",
    "clearml": "Logger.report_scalar Logger.report_histogram Logger.report_image Logger.report_text",
    "torch.utils.tensorboard.writer": "FileWriter.add_event",
    "tensorboardX.writer": "FileWriter.add_event",
}


def variables(folder: str) -> dict[str, str]:
    """Each tracker's own switch. Those that can only go offline keep their runs in `folder`."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": _mlflow_store(folder),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": os.path.join(folder, "comet"),
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
    }


def at_start(folder: str) -> Iterator[Hook]:
    """For a whole job. An argument in the script, such as `mode="online"`, would beat each of the variables."""
    yield Hook("wandb", "init", functools.partial(_with_keywords, {"mode": "disabled"}))
    yield Hook("wandb", "login", lambda *_, **__: True)
    yield Hook("comet_ml", "Experiment.__init__", functools.partial(_with_keywords, {"disabled": True}))
    yield Hook("comet_ml", "start", functools.partial(_with_keywords, {"online": False}))
    yield Hook("neptune", "Run.__init__", functools.partial(_with_keywords, {"mode": "offline"}))
    for module in ("mlflow.tracking._tracking_service.utils", "mlflow.tracking._model_registry.utils"):
        for name in ("_resolve_tracking_uri", "get_tracking_uri", "_resolve_registry_uri"):
            yield Hook(module, name, lambda *_, **__: _mlflow_store(folder))
    yield Hook("mlflow.tracking.fluent", "start_run", _start_new_mlflow_run)
    yield from _hub()


def in_mid_run() -> Iterator[Hook]:
    """For a diagnosis, in a process whose trackers are connected."""
    for module, names in _LOGGING_CALLS.items():
        yield from (Hook(module, name, lambda *_, **__: None) for name in names.split())
    yield from _hub()


def _with_keywords(forced: dict[str, Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | forced)


def _mlflow_store(folder: str) -> str:
    return pathlib.Path(folder, "mlruns").as_uri()


def _start_new_mlflow_run(original: Any, run_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """A job that resumes names a run which only the real store has."""
    mlflow = sys.modules["mlflow"]
    run_id = run_id or os.environ.pop("MLFLOW_RUN_ID", None)
    try:
        known = run_id and mlflow.get_run(run_id).info.run_id
    except mlflow.MlflowException:
        known = None
    return original(known, *args, **kwargs)


def _hub() -> Iterator[Hook]:
    """Not `HF_HUB_OFFLINE`, which would stop downloads too, and make a push raise."""
    module = "huggingface_hub.hf_api"
    yield Hook(module, "HfApi.create_repo", _repository)
    yield from (Hook(module, f"HfApi.{name}", _commit) for name in _HUB_COMMITS.split())
    yield from (Hook(module, f"HfApi.{name}", lambda *_, **__: None) for name in _HUB_CHANGES.split())


def _repository(original: Any, api: Any, repo_id: str = "", *_: Any, **__: Any) -> Any:
    name = repo_id if "/" in repo_id else f"rehearsal/{repo_id or 'model'}"
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(f"{api.endpoint}/{name}", endpoint=api.endpoint)


def _commit(original: Any, api: Any, *_: Any, run_as_future: bool = False, **__: Any) -> Any:
    address = f"{sys.modules['huggingface_hub'].constants.ENDPOINT}/rehearsal/model/commit/0"
    commit = sys.modules["huggingface_hub.hf_api"].CommitInfo(address, "", "", "0")
    if not run_as_future:
        return commit
    future = Future[Any]()
    future.set_result(commit)
    return future
