"""A rehearsed job sends nothing to a tracker or to the Hub, even if its own code asks to be online."""

import http.server
import importlib.util
import threading

import pytest
from harness import run_whynan, write_script

from whynan.rehearsal import fence

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not fence.is_available(), reason="needs Landlock")]
JOBS = {
    "wandb": """
        wandb.login(key="0" * 40, host=SERVER)
        with wandb.init(project="p", mode="online") as run:
            run.log({"loss": 1.0})
    """,
    "mlflow": """
        mlflow.set_tracking_uri(SERVER)
        mlflow.set_experiment("e")
        with mlflow.start_run(run_id="0" * 32):
            mlflow.log_metric("loss", 1.0)
            mlflow.log_artifact(__file__)
        mlflow.MlflowClient(SERVER).create_experiment("other")
    """,
    "comet_ml": """
        comet_ml.Experiment(api_key="key").log_metric("loss", 1.0)
        comet_ml.start(api_key="key", online=True, mode="create").log_metric("loss", 1.0)
    """,
    "neptune": """
        with neptune.init_run(project="a/b", mode="async") as run:
            run["loss"].append(1.0)
    """,
    "clearml": """
        clearml.Task.init("p", "t").get_logger().report_scalar("loss", "train", 1.0, 0)
    """,
    "huggingface_hub": """
        from huggingface_hub import create_repo, upload_file, upload_folder
        repository = create_repo("me/model", token="key").repo_id
        upload_file(path_or_fileobj=__file__, path_in_repo="a", repo_id=repository, token="key")
        upload_folder(folder_path=".", repo_id=repository, token="key", run_as_future=True).result().commit_url
    """,
}
ADDRESSES = "WANDB_BASE_URL COMET_URL_OVERRIDE CLEARML_API_HOST CLEARML_WEB_HOST CLEARML_FILES_HOST HF_ENDPOINT"


@pytest.fixture
def server():
    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.requestline)
            self.send_error(403)

        do_POST = do_PUT = do_HEAD = do_GET

    requests = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


@pytest.mark.parametrize("package", JOBS)
def test_nothing_is_sent_and_the_job_works(package, tmp_path, server):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    address, requests = server
    write_script(
        tmp_path, f"\n        import {package}\n        SERVER = {address!r}{JOBS[package]}    print('done')\n"
    )
    done = run_whynan("headroom", "train.py", cwd=tmp_path, variables=dict.fromkeys(ADDRESSES.split(), address))
    assert done.returncode == 0 and "done" in done.stdout, done.stderr
    assert requests == [] and [path.name for path in tmp_path.iterdir()] == ["train.py"]
