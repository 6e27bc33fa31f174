"""Which of a job's environment variables are kept, so that a rehearsal is the job that failed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from whynan.channel.plan import Job
from whynan.support.secrets import is_secret

# These belong to a login, a terminal or a scheduler's allocation, which may be gone. The present ones are used.
_OF_THE_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|TERM\w*|COLORTERM|COLUMNS|LINES|(NO|FORCE)_COLOR|LS_COLORS|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY"
    r"|TMUX\w*|STY|SSH_\w+|DBUS_\w+|GPG_\w+|KRB5CCNAME|XDG_(RUNTIME_DIR|SESSION_\w+|STATE_HOME)|HOSTNAME|VSCODE_\w+"
    r"|TMPDIR|TMP|TEMP|BASH_FUNC_.*|WHYNAN_\w+|SLURM_(?!ARRAY_|JOB_?ID$|JOB_NAME$)\w+|(OMPI|PMIX?|TORCHELASTIC)_\w+"
    r"|WANDB_SERVICE"
)
# As one rank of several, the job would wait for ranks that nobody starts.
_OF_A_RANK = re.compile(r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)")
# The job's own value is used only if there is none now, since another card may have been allotted.
_PRESENT_FIRST = re.compile(r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|MASTER_(ADDR|PORT)")


def recorded(job: Job, environment: Mapping[str, str]) -> Job:
    is_one_of_several = environment.get("WORLD_SIZE", "1") != "1" and "RANK" in environment
    own = {
        name: value
        for name, value in environment.items()
        if not _OF_THE_SESSION.fullmatch(name) and not (is_one_of_several and _OF_A_RANK.fullmatch(name))
    }
    secret_names = tuple(sorted(name for name, value in own.items() if is_secret(name, value)))
    plain = {name: value for name, value in own.items() if name not in secret_names}
    return job._replace(environment=plain, secret_names=secret_names)


def restored(job: Job, present: Mapping[str, str]) -> dict[str, str]:
    """A variable that has been set since is left out, unless it is a secret or the session's."""
    if job.environment is None:
        return dict(present)
    environment = dict(job.environment)
    for name, value in present.items():
        is_secret_now = name in job.secret_names or (name not in job.environment and is_secret(name, value))
        if is_secret_now or _OF_THE_SESSION.fullmatch(name) or _PRESENT_FIRST.fullmatch(name):
            environment[name] = value
    return environment | {"PWD": job.folder}
