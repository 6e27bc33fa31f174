"""Check each sentence that whynan says of a program against what that program was built to do."""

import math
import re

from generated import data_code, truth

_NUMBER = r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)"
_CLAIMS = []


def claim(pattern):
    """The function is given the program and the pattern's groups, and says whether the sentence is true."""

    def register(check):
        _CLAIMS.append((re.compile(pattern.replace("NUMBER", _NUMBER)), check))
        return check

    return register


def false_sentences(program, report, screen):
    """On the screen, and in what the report keeps for `show --full` and the page."""
    kept = [report["detail"], report["symptom"]["text"], *report["notes"], *report["changes"], *report["unseen"]]
    kept += (report["onset"] or {}).get("findings", [])
    kept += [f"{stop['file']}:{stop['line']} {stop['seen']}" for stop in report["trail"]]
    text = " ".join(" ".join([screen, *kept]).split())
    found = ((match, check) for pattern, check in _CLAIMS for match in pattern.finditer(text))
    return sorted({match[0] for match, check in found if not check(program, *match.groups())})


def _number(text):
    return float(text.replace(",", ""))


def _is_near(text, value):
    return abs(_number(text) - value) <= 0.06 * abs(value)


def _is_marked(program, file, line, *marks):
    return any((file, int(line)) in program.lines[mark] for mark in marks)


def _rate_at(design, step):
    mechanism = design.mechanism
    if mechanism.name == "one large update":
        return 0.01 * (mechanism.bad if step == design.iteration else step < design.iteration)
    is_raised = mechanism.name == "rising schedule" and step >= design.iteration
    return mechanism.bad if mechanism.name == "high rate" else 0.01 * (mechanism.bad if is_raised else 1)


@claim(r"after (?:a|the) resume|restored (?:the optimizer's|that) state|state was restored")
def _it_was_resumed(program):
    return program.design.age == "resumed"


@claim(r"without the optimizer's state|with a fresh optimizer|optimizer was replaced|was unfrozen|second moment")
def _none_of_these_is_built(program):
    return False


@claim(r"(?:a fault at step|That was at step|It showed at step|evaluation after) NUMBER")
def _when_it_showed(program, step):
    design = program.design
    # A divergence takes some steps, a scaler some to give up, and a large update shows in the step after it.
    is_later = design.mechanism.is_of_updates or (design.loop == "scaler" and design.mechanism.phase == "backward")
    return (
        design.iteration - truth.is_fetched_ahead(design)
        <= _number(step)
        <= (design.last_step if is_later else design.iteration)
    )


@claim(r"whynan: step NUMBER (?:went|could not)")
def _when_it_was_born(program, step):
    if truth.is_born_into_a_cache(program.design) and _number(step) == 0:
        return True
    return _when_it_showed(program, step) and not truth.is_at_set_up(program.design)


@claim(r"whynan: set-up went")
def _it_was_born_at_set_up(program):
    return truth.is_at_set_up(program.design)


@claim(r"went \S+ in the (forward|backward|data|update)")
def _in_that_phase(program, phase):
    return truth.phase_of(program.design) in (None, phase)


@claim(r"(?:diverged from|began to grow after|the update at) step NUMBER")
def _when_the_updates_went_wrong(program, step):
    return program.design.mechanism.is_of_updates and abs(_number(step) - program.design.iteration) <= 1


@claim(r"learning rate at step NUMBER was NUMBER")
def _the_rate_then(program, step, rate):
    return _is_near(rate, _rate_at(program.design, int(step)))


@claim(r"rate had been NUMBER at step NUMBER")
def _the_rate_before(program, rate, step):
    return _the_rate_then(program, step, rate)


@claim(r"learning rate rose to NUMBER")
def _the_rate_rose(program, rate):
    design = program.design
    return (
        design.mechanism.name != "high rate" and _is_near(rate, _rate_at(design, design.iteration)) and rate != "0.01"
    )


@claim(r"set at (\S+):(\d+)")
def _where_the_rate_is_set(program, file, line):
    return _is_marked(program, file, line, "optimizer")


@claim(r"[Ss]amples? NUMBER(?:, \d+)*(?: and \d+ more)? of the batch")
def _that_sample_is_at_fault(program, position):
    return program.design.source == "data" and _number(position) == program.design.position_in_batch


@claim(r"Every sample|--on-fault skip|whynan scan|leave out (?:item|sample)")
def _the_data_is_at_fault(program):
    return program.design.source == "data"


@claim(r"(case_\d+)")
def _that_item_is_at_fault(program, name):
    return program.design.source == "data" and name == data_code.name_of(data_code.bad_item(program.design)[1])


@claim(r"(?:the batch|the input) arrived bad|already holds")
def _the_data_holds_it(program):
    return program.design.mechanism.cause == "bad-input"


@claim(r"was already bad|before it is used|made from values like these")
def _the_state_held_it(program):
    design = program.design
    return design.is_ahead or design.mechanism.cause in ("bad-state", "uninitialized")


@claim(r"It was so in `(\S+)`|(\S+) holds NaN in `")
def _that_file_holds_it(program, *files):
    return program.design.mechanism.cause == "bad-state" and "released.pt" in files


@claim(r"never written|Only a part of it was seen written")
def _it_was_never_written(program):
    return program.design.mechanism.cause == "uninitialized"


@claim(r"The kernel is to blame|a fault in aten")
def _the_kernel_is_faulty(program):
    return program.design.mechanism.cause == "kernel"


@claim(r"NumPy warned|NumPy: ")
def _numpy_made_it(program):
    return program.design.is_ahead and program.design.route == "NumPy"


@claim(r"Some parameters or buffers are not finite")
def _some_state_is_bad(program):
    design = program.design
    return _the_state_held_it(program) and design.route not in ("attribute", "cache") and design.source != "data"


@claim(r"training has spoiled them|damaged the weights|training diverged")
def _the_weights_are_spoiled(program):
    return program.design.mechanism.is_of_updates


@claim(r"[Ww]eights are intact")
def _the_weights_are_intact(program):
    has_bad_parameter = _the_state_held_it(program) and program.design.route == "parameter"
    return not (program.design.mechanism.is_of_updates or has_bad_parameter)


@claim(r"this optimizer trains `(\S+)`")
def _it_is_trained(program, name):
    return "levels" not in name


@claim(r"were not taped, to save time")
def _it_is_an_old_run(program):
    # A framework's own work between steps may be costly too, on a slow machine.
    return program.design.age == "long untaped" or program.design.loop in ("Lightning", "Trainer")


@claim(r"The loss was (\S+) when the update was due")
def _the_loss_was_bad(program, _):
    return program.design.age != "evaluation" and program.design.mechanism.phase != "backward"


@claim(r"With gradients off")
def _it_was_evaluated(program):
    return program.design.age == "evaluation" or program.design.can_show_in_validation


@claim(r"`level` is NUMBER(?: in NUMBER of NUMBER places)?\.")
def _the_level_is_so(program, value, count, _):
    design = program.design
    return _is_near(value, design.mechanism.bad) and (count is None or (count == "1") == (design.source == "data"))


@claim(r"(?:log|acos|exp)\(NUMBER\)")
def _the_argument_is_so(program, value):
    design = program.design
    # Ahead of its use, the operand is the whole table, whose other levels may be out of range too.
    return design.is_ahead or _is_near(value, design.mechanism.bad)


@claim(r"loss grew from NUMBER at step NUMBER to NUMBER at step NUMBER")
def _the_log_shows_those_losses(program, then, then_step, now, now_step):
    # With accumulation the log has each micro-batch, and whynan their sum.
    pairs = () if program.design.micro_batches > 1 else ((then, then_step), (now, now_step))
    return all(_is_near(loss, program.logged_losses.get(_number(step), math.nan)) for loss, step in pairs)


@claim(r"The loss was NUMBER, which is")
def _the_log_shows_that_spike(program, loss):
    is_logged = any(_is_near(loss, logged) for logged in program.logged_losses.values())
    return program.design.mechanism.is_spike and (is_logged or program.design.micro_batches > 1)


@claim(r"last update is not to blame|With another sample in place|far out of range|amplified an ordinary value")
def _a_sample_spiked(program):
    return program.design.mechanism.is_spike and program.design.source == "data"


@claim(r"had changed and were put back")
def _an_update_was_made(program):
    # An update by hand is judged only once it has been made.
    return program.design.mechanism.is_of_updates or program.design.loop == "by hand"


@claim(r"The weights are to blame")
def _an_update_did_harm(program):
    return program.design.mechanism.is_of_updates


@claim(r"cannot be stacked: item \d+ has shape \[(\d+)\]|pad the items to a common shape")
def _an_item_is_short(program, length):
    return program.design.mechanism.cause == "ragged-batch" and length in (None, "6")


@claim(r"first of NUMBER (?:calls|layers) that fail")
def _the_kernel_fails_twice(program, count):
    return program.design.mechanism.cause == "kernel" and count == "2"


@claim(r"read it from a copy")
def _it_was_copied(program):
    return program.design.route == "moving average"


@claim(r"was kept in a cache")
def _it_was_cached(program):
    return program.design.route == "cache"


@claim(r"The value stayed in")
def _it_was_made_ahead(program):
    return _the_state_held_it(program)


@claim(r"this setting reaches")
def _a_setting_is_at_fault(program):
    return program.design.has_setting


@claim(r"choose another value for `(\S+)`")
def _that_setting_is_at_fault(program, name):
    return program.design.has_setting and name.strip("-").replace("-", "_").lower() == program.design.key


@claim(r"of (?:item|sample) \d+ (?:holds|is) ")
def _the_item_is_odd(program):
    return program.design.source == "data"


@claim(r"Training goes on")
def _it_was_only_evaluated(program):
    return program.design.age == "evaluation"


_SENTENCES_OF_CAUSES = {
    "has no elements": "empty-reduction",
    "Every entry of a row is masked": "inf-arithmetic",
    "has no finite derivative": "singular-gradient",
    "which rounds to 0 in": "underflow",
    "takes values from -1 to 1": "domain",
    "It overflows past": "overflow",
}


@claim(f"({'|'.join(_SENTENCES_OF_CAUSES)})")
def _that_is_the_mechanism(program, words):
    return program.design.mechanism.cause == _SENTENCES_OF_CAUSES[words]
