"""Run a case as a user would, and collect what is wrong: in its report, on its fixed twin, and with its patch."""

import functools
import json
import re
import shutil
import statistics
import sys

import fast_start
import screens

from grading import fields

WHYNAN = [sys.executable, "-m", "whynan"]
LOSSES = re.compile(r"(step \d+) loss ([-+]?\d[-+\d.e]*)")
FIGURES = re.compile(r"\b([a-z]+) ([-+]?\d[-+\d.e]*)")
NON_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
# The faulty kernel or dataset stays behind.
NOT_PORTABLE = {"kernel", "ragged-batch"}
SECONDS = 300


class Grader:
    """A mistake is a sentence under the name of what is wrong. A run that takes too long raises."""

    def __init__(self, case, scratch, environment):
        self.case, self.truth, self._scratch = case, case.truth, scratch
        self._environment = environment | {"COLUMNS": str(screens.COLUMNS)}

    def mistakes_in_report(self):
        """Less than `mistakes`, for a case that is run a second time in other surroundings."""
        wrong = self._incident_and_mistakes()[1] if self.case.is_faulty else {"healthy": self._when_healthy()}
        return {name: sentence for name, sentence in wrong.items() if sentence}

    def mistakes(self):
        wrong = {"twin" if self.case.is_faulty else "healthy": self._when_healthy()}
        if self.case.is_faulty:
            wrong |= self._when_faulty()
        return {name: sentence for name, sentence in wrong.items() if sentence}

    def _run(self, command, folder):
        done = fast_start.run(command, folder, self._environment, timeout=SECONDS, merges_streams=True)
        print(f"$ {' '.join(map(str, command[1:]))}\n{done.stdout[-6000:]}[status {done.returncode}]\n")
        return done

    def _watch(self, folder):
        out = folder.with_name(f"{folder.name}-out")
        done = self._run([*WHYNAN, "run", *self.case.flags, "--out", out, "--", *self.case.command], folder)
        return done, sorted(path.parent for path in out.rglob("report.json"))

    @functools.cached_property
    def _healthy_output(self):
        """Of the healthy script or the fixed twin, unwatched. This proves the case's truth too."""
        done = self._run(self.case.command, self.case.copy_to(self._scratch / "plain", self.case.is_faulty))
        assert not self._ailment_of(done), f"the case is not healthy when it should be: {self._ailment_of(done)}"
        return done.stdout

    def _ailment_of(self, done):
        output = done.stdout
        if done.returncode or NON_FINITE.search(output) or re.search(self.truth.get("symptom", "(?!)"), output):
            return f"the run fails: {output[-200:]!r}"
        if "result" in self.truth:
            pattern, low, high = self.truth["result"]
            if not any(low <= float(last) <= high for last in re.findall(pattern, output)[-1:]):
                return f"the result is {re.findall(pattern, output)[-1:]}, not {low} to {high}"
        return None

    def _when_healthy(self):
        done, incidents = self._watch(self.case.copy_to(self._scratch / "healthy", self.case.is_faulty))
        if incidents or done.returncode:
            return f"{len(incidents)} incidents, and status {done.returncode}"
        figures = LOSSES if LOSSES.search(self._healthy_output) else FIGURES
        unwatched = sorted(figures.findall(self._healthy_output))
        assert unwatched, "the case prints no figures"
        return None if sorted(figures.findall(done.stdout)) == unwatched else "watching changed the figures"

    def _incident_and_mistakes(self):
        """The incident's folder, if there is just one, and what is wrong in it."""
        done, incidents = self._watch(self.case.copy_to(self._scratch / "faulty"))
        if len(incidents) != 1 or done.returncode != 3:
            return None, {"incident": f"{len(incidents)} incidents, and status {done.returncode}"}
        report = json.loads((incidents[0] / "report.json").read_text())
        wrong = fields.mistakes_in(self.case, report, done.stdout)
        if self.truth.get("finite with a fix") and not any(fix["verified"] or fix["helped"] for fix in report["fixes"]):
            wrong["finite with a fix"] = "no fix kept the step finite"
        return incidents[0], wrong

    def _when_faulty(self):
        incident, wrong = self._incident_and_mistakes()
        if incident is not None:
            wrong |= self._with_patch(incident, self._scratch / "faulty")
        if incident is not None and NOT_PORTABLE.isdisjoint(self.truth["cause"]):
            wrong["replay"] = self._elsewhere(incident, self._scratch / "faulty")
        return wrong

    def _with_patch(self, incident, job):
        """whynan edits the script, which then runs unwatched beside the truth's own fix."""
        status = self._run([*WHYNAN, "fix", incident, "--check", "--apply"], job).returncode
        if status:
            return {} if status == 1 and self.truth.get("patch") == "optional" else {"no patch": f"status {status}"}
        done = self._run(self.case.command, job)
        return {"bad patch": self._ailment_of(done) or _unlike(_losses(done.stdout), _losses(self._healthy_output))}

    def _elsewhere(self, incident, job):
        """A moved copy of the incident reproduces, with the script gone."""
        moved = shutil.move(incident, self._scratch / "moved")
        shutil.rmtree(job)
        done = self._run([*WHYNAN, "replay", moved, "--json"], self._scratch)
        return None if done.returncode == 0 and '"reproduced": true' in done.stdout else "it does not reproduce"


def _losses(output):
    return [abs(float(loss)) for _, loss in LOSSES.findall(output)]


def _unlike(patched, usual):
    if 2 * len(patched) < len(usual):
        return "the run is cut short"
    if usual and max(patched) > 100 * max(*usual, 0.1):
        return f"the loss reaches {max(patched):.3g}, not {max(usual):.3g}"
    if usual and statistics.median(patched[-5:]) > 10 * max(statistics.median(usual[-5:]), 0.1):
        return f"the loss ends near {patched[-1]:.3g}, not {usual[-1]:.3g}"
    return None
