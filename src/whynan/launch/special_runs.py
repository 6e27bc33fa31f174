"""The commands that launch a run for a purpose of their own: rerun, headroom and demo. Each returns the exit status."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

from whynan import config
from whynan.errors import FAULT_STATUS, UsageError
from whynan.incident import store, strict_json
from whynan.launch import launcher, marks, reruns
from whynan.support.messages import say
from whynan.tools.headroom import risks

_DEMO_SCRIPT = Path(__file__).parents[1] / "tools" / "demo" / "train.py"


def rerun(folder: Path, from_step: int | None, out: str | None, is_trusted: bool) -> int:
    """Run an incident's command from the same random state, watched in full around the failing step."""
    report, plan = store.read_report(folder), reruns.plan_of(folder, is_trusted)
    # The NaN is only the end of a divergence, so the rerun stops and diagnoses where that began.
    onset = report.onset.step if report.onset is not None and report.spike is None and from_step is None else None
    from_step = plan.from_step if from_step is None else from_step
    from_step = from_step if onset is None else min(from_step, onset)
    say(f"running {plan.shown_command} again, side effects and all, and watching in full from step {from_step}.")
    variables = plan.variables() | reruns.in_full_from(from_step, report)
    if onset is not None:
        variables["WHYNAN_RERUN_ONSET"] = str(onset)
    settings = config.load(out=out or folder.parent, on_fault="stop", light=False)
    return launcher.launch(plan.command, plan.watching_like_the_run(settings), variables, plan.folder, _after_rerun)


def _after_rerun(scratch: str, status: int) -> int:
    if marks.is_left(scratch, marks.FAULT) or status < 0:
        return status
    if status:
        say(f"the command failed with status {status}, and no non-finite value was seen to cause that.")
    else:
        say(
            "the fault did not recur. The run depends on something that was not recorded (an unseeded "
            "`default_rng`, files, timing, a kernel that is not deterministic), or only compiled code shows it."
        )
    return status


def headroom(command: list[str], steps: int, json_file: Path | None) -> int:
    """Survey the first `steps` updates of a job, and print what came closest to failing."""
    from whynan.report.terminal import clean

    if steps < 1:
        raise UsageError("--steps must be 1 or more")

    def conclude(scratch: str, status: int) -> int:
        paths = sorted(Path(scratch).glob("headroom-*.json"))
        if not paths:
            say("the script called no module, so there is nothing to rank.")
            return status
        survey = risks.merged(msgspec.json.decode(path.read_bytes(), type=risks.Survey) for path in paths)
        say("\n".join(map(clean, risks.describe(survey, status == FAULT_STATUS))))
        if json_file is not None:
            try:
                json_file.write_bytes(strict_json.encode(survey))
            except OSError as error:
                raise UsageError(f"cannot write {json_file}: {error.strerror}") from None
        return status

    settings = config.load(on_fault="stop", light=False)
    return launcher.launch(command, settings, {"WHYNAN_HEADROOM": str(steps)}, afterwards=conclude)


def demo(out: str | None) -> int:
    """Train a small U-Net until it fails, and diagnose it like any other script."""
    settings = config.Settings(out=config.load(out=out).out)
    # A copy, since files inside an installed package count as a library's and not as the user's.
    # It is left behind, so that `whynan fix` has something to patch.
    folder = tempfile.mkdtemp(prefix="whynan-demo-")
    shutil.copy(_DEMO_SCRIPT, folder)
    status = launcher.launch([sys.executable, _DEMO_SCRIPT.name], settings, folder=str(Path(folder).resolve()))
    if status != FAULT_STATUS:
        say(f"the demo should have stopped on its fault, but ended with status {status}.")
        return 1
    return 0
