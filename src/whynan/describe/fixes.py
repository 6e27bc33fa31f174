"""The words for each fix, and for what came of its trial."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from whynan.fixes.phrases import Phrase, PhraseKind
from whynan.fixes.proposals import FoundFix
from whynan.fixes.trials import TrialKind
from whynan.records import Fix
from whynan.report.causes import PADDING_COLLATE
from whynan.support.numbers import number

_LISTED = 6
PHRASES: dict[PhraseKind, str] = {
    "expression": "{code}",
    "joined": "{first}; {second}",
    "both": "{first} and {second}",
    "several": "{first} and {count} more changes",
    "as constant": "it turns this term into a constant, from which nothing is learnt",
    "earlier line": "that line ran before this step",
    "in numpy": "no replay reaches into NumPy",
    "bounds": "bounds the amplification",
    "equal weights": "a row that is masked throughout then has equal weights",
    "stable": "the same function, computed stably",
    "masks input": "masks the input, where the result was masked anyway",
    "inside domain": "keeps it inside the domain",
    "cut off": "larger exponents are cut off, and get no gradient",
    "adds nothing": "that sample adds nothing to the loss",
    "zero term": "the term is 0 when there is nothing to average",
    "in float32": "this expression in float32",
    "finite mask": "the masked entries become finite",
    "without term": "the model trains without it",
    "all needed": "each birth lay behind the one before, so all are needed",
    "one behind another": "each birth lay behind the one before",
    "zero quotient": "the quotient is 0 where its divisor is",
    "log-probabilities": "use `{function}` at {file}:{line}, and drop the log",
    "leave out term": "leave out the term `{code}`",
    "earlier cast": "it has to act on the cast, which came before this step",
    "cast to bfloat16": "cast to bfloat16 and not to float16",
    "moves limit": "it only moves the limit",
    "avoids kernel": "the kernel stays faulty",
    "autocast off": "autocast off",
    "backend off": "{name} off",
    "large input": "the input itself is that large, and needs scaling or cleaning",
    "dtype": "{dtype}",
    "dtype setting": "{dtype}: {setting}",
    "float32 modules": "float32 for {names} only",
    "each needed": "each of them is needed",
    "crowded": "`{name}` still reaches {share} of {dtype}'s limit",
    "float32 somewhere": "float32 for a few modules only",
    "search cut short": "the search ran out of time or memory",
    "no hook": "no communication hook",
    "own gradients": "on this rank's gradients",
    "coarse state": "the optimizer's state is still too coarse in this dtype",
    "afresh": "start the optimizer afresh",
    "averages lost": "its averages are lost",
    "schedule still bad": "the schedule still gives no number here",
    "mend kernel": "mend the kernel's indexing, so that it keeps inside its tensors and writes all of its output",
    "until mended": "until then, its result depends on whatever lies in that memory",
    "any call": "it shows the fault on any call",
    "in place of": "in place of {number}",
    "argument": "{module}({name}={value})",
    "in optimizer": "{name}={value} in the optimizer",
    "last rate": "keep the last finite learning rate, {number}",
    "check kernel": "test it with `whynan.check_kernel({call}, ...)`",
    "not on meta": "compute `{name}` again after `to_empty`, or build the model in memory and not on `meta`",
    "random start": "start `{name}` small and random, and not at zero",
    "earlier steps": "it has to act on the steps before",
    "just restored": "the fault came just after its state was restored",
    "without state": "check how the optimizer's state was saved, or resume once without it",
    "load state": "load the optimizer's state with the weights",
    "never decays": "the second moment then never decays",
    "clip": "clip the gradients to a norm of 1",
    "warm up": "warm the learning rate up over {steps} steps",
    "lower rate": "a lower learning rate",
    "lower rate than": "a lower learning rate than {number}",
    "harmless item": "loaded again, that item was harmless, so it is not the item that is at fault",
    "too many": "{failing:,} of {items} fail, too many to leave out",
    "beyond the item": "look at what else makes this batch, such as a random transform",
    "common to items": "mend what the failing items have in common, or the code that takes them",
    "one shape": "pad or crop the items to one shape, or batch them by shape",
    "mend write": "mend the write at {file}:{line}, or the settings that it reads",
    "lower decay": "lower the weight decay of {number}, which {file}:{line} sets",
    "leave out": "leave out {noun} {listed}",
    "all searched": "all {items} were searched",
    "part searched": "{searched:,} of {total:,} items were searched",
    "trial": "{ending}",
    "unreached expression": "a change to that expression",
    "spoiled before": "the step also reads a value that was bad before it began",
    "next birth": "the next birth is at {file}:{line}, in `{code}`",
    "wild loss": "finite, but the loss is {number}, where about {usual} is usual",
    "wild norm": "finite, but the gradient norm is {number}, where about {usual} is usual",
    "wild beside another": "finite, but the loss is {number}, where another fix gives {usual}",
    "other samples": "the batch's other samples",
    "previous batch": "the step before",
    "set key": "`{key}`: `{new}` for `{old}`",
    "set literal": "`{new}` for `{old}`",
    "change flag": "`{new}` for `{old}` on the command line",
    "add flag": "add `{new}` to the command line",
    "drop flag": "drop `{old}` from the command line",
    "and so on": "{first}, and so on",
    "changes healthy": "it changes healthy batches",
    "mistake upstream": "mend what computes this operand, and add no guard",
    "mistake upstream from": "mend what computes this operand, from {file}:{line} on, and add no guard",
    "far outside": "it reaches {number}, which is outside the domain by more than rounding, in {count:,} of "
    "{total:,} places",
    "earlier state": "go back to a checkpoint from before `{name}` went bad",
    "lost values": "its values are lost, and no patch can bring them back",
    "mend data": "mend the data where it is made; a missing target can also be masked out of the loss",
    "invented values": "zeros in their place would be learnt as data",
    "other readers": "anything else that reads those probabilities has to change too",
    "one element": "the deviation of one element is then 0",
    "negative rate": "mend the schedule: the learning rate falls to {number}",
    "climbs": "a negative rate climbs the loss, however small it is",
    "own clipping": "turn the program's own clipping on, {change}",
    "lower rate by": "a lower learning rate, {change}",
    "in dtype": "in {dtype}",
    "is target": "the model is trained towards this value, so a guard would invent a target",
    "infinite datum": "no finite number is right for this quotient, so a guard would invent data",
    "any nan": "it makes 0 of any NaN in this term, whatever the cause",
    "source not found": "whynan did not find where that number is written",
    "other value": "choose another value for `{name}`, {place}",
    "multiplies rate": "the schedule multiplies the learning rate by {number}",
    "computed from it": "the value that fails is computed from it",
    "drop last": "drop the loader's last batch",
    "one item left": "it has a single item, where the others have several",
    "all masked": "every sample of the batch is masked throughout, so the mask may be the wrong way round",
    "decay": "a schedule that lowers the rate, {change}",
}
TRIAL_ENDINGS: dict[TrialKind, str] = {
    "works": "",
    "bad loss": "",
    "bad gradient": "the gradients are not finite",
    "bad update": "the update is not finite",
    "not cured": "still not finite",
    "still spikes": "the step is still far outside the healthy range",
    "still crashes": "it raised {error}",
    "edit raised": "its text raised {error}",
    "raised": "whynan's trial of it raised {error}",
    "unfinished": "the step could not be run to its end",
    "unreached": "the replay could not reach into that expression",
    "shifted rows": "the script picks samples by their position in the batch",
    "out of time": "out of time",
    "out of memory": "out of memory",
    "not alone": "one rank cannot run this step alone",
    "no replay": "no replay showed the fault",
}
# One step cannot try these, so they are given as advice.
FOR_RAGGED_BATCH = (
    Fix(
        summary="pad the items to a common shape in a `collate_fn`",
        remark="and mask the padding in the loss",
        example=PADDING_COLLATE,
    ),
    Fix(summary="crop or resize each item to one shape in the Dataset"),
    Fix(summary="group items of equal shape with a `batch_sampler`", remark="or use `batch_size=1`"),
)


def record(finding: FoundFix) -> Fix:
    return replace(
        finding.fix,
        summary=_in_words(finding.summary),
        is_expression=finding.summary.kind == "expression",
        remark="" if finding.remark is None else _in_words(finding.remark),
        compared_with=None if finding.compared_with is None else _in_words(finding.compared_with),
    )


def _in_words(phrase: Phrase) -> str:
    template = PHRASES[phrase.kind]
    if phrase.kind == "trial":
        template = TRIAL_ENDINGS[cast(TrialKind, phrase.blanks["ending"])]
    return template.format_map({name: _written(value) for name, value in phrase.blanks.items()})


def _written(value: object) -> object:
    if isinstance(value, Phrase):
        return f"`{_in_words(value)}`" if value.kind == "expression" else _in_words(value)
    if isinstance(value, tuple):
        more = f" and {len(value) - _LISTED} more" if len(value) > _LISTED else ""
        return ", ".join(map(str, value[:_LISTED])) + more
    return number(value) if isinstance(value, float) else value
