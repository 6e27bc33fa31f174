"""What is meant to be shared holds no secret, and no more of the data than it says."""

import dataclasses
import struct
import typing
import zipfile

import pytest

from scripts import report_of
from whynan import records
from whynan.cli.main import main
from whynan.incident import strict_json
from whynan.report import markdown, page, sharing, terminal
from whynan.support import secrets

SECRET = "s3cr3tValue"
WITH_SECRETS = [
    f'load("model", token="{SECRET}")',
    f"connect(password = '{SECRET}', port=5432)",
    f'api_key: str = "{SECRET}"',
    f'os.environ["WANDB_API_KEY"] = "{SECRET}"',
    f'os.getenv("HF_TOKEN", "{SECRET}")',
    f'headers = {{"Authorization": "Bearer {SECRET}"}}',
    f'read("postgresql://me:{SECRET}@db/runs")',
    f'get("https://host/data?sig={SECRET}&part=1")',
    f'parser.add_argument("--secret", type=str, default="{SECRET}")',
    f'wandb.login(key="{SECRET}")',
    f'use("hf_{SECRET}{SECRET}")',
    f'use("0a1b2c3d{SECRET}4e5f6a7b8c9d")',
    f"connect(user='bob', pwd='{SECRET}')",
    f"get(url, auth=('bob', '{SECRET}'))",
    f"connect()  # the password is {SECRET} for now",
    f'run("upload --api-key {SECRET}")',
]
WITHOUT_SECRETS = [
    'tokenizer.pad_token = "<pad>"',
    'sorted(rows, key="length")',
    'batch["token_type_ids"], batch["key"], "query"',
    "Qwen2VLForConditionalGeneration.from_pretrained('Qwen/Qwen2-VL-2B-Instruct')",
    "attention(query, key=key, value=value) / max_tokens",
]


@pytest.mark.parametrize("line", WITH_SECRETS)
def test_a_secret_in_a_line_is_masked_in_every_view_and_the_carets_stay_in_place(line):
    source = f"x = {line}.log()"
    birth = records.Birth(file="a.py", line=1, source=source, column=len(source) - 5, end_column=len(source))
    fix = records.Fix(
        summary=f"use {line}", diff=f"-{source}", edits=(records.Edit(file="a.py", line=1, old=source, new=""),)
    )
    report = records.Report(birth=birth, fixes=(fix,))
    exported = sharing.for_export(report)
    views = terminal.as_text(report, full=True), page.render(report), markdown.render(exported)
    assert not [view for view in (*views, strict_json.encode(exported).decode()) if SECRET in view]
    assert exported.birth.source[birth.column :] == "log()" and not exported.fixes[0].edits


@pytest.mark.parametrize("line", WITHOUT_SECRETS)
def test_ordinary_code_is_not_masked(line):
    assert secrets.masked(line) == line


def test_secret_variables_and_arguments_are_told_from_settings():
    hidden = "HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD DB_PASS GITHUB_PAT ClientSecret"
    plain = "TOKENIZERS_PARALLELISM MAX_TOKENS PAD_TOKEN HF_TOKEN_PATH PYTHONPATH KEYBOARD"
    assert [name for name in f"{hidden} {plain}".split() if secrets.is_secret(name, "1")] == hidden.split()
    assert secrets.masked_arguments(["--token", "a", "--lr", "1", "db.password=b", "--api-key=c"]) == [
        *("--token", "***", "--lr", "1", "db.password=***", "--api-key=***")
    ]


def filled(kind, text):
    """A record in which every text is `text`, every number 987654, and every list has one member."""
    hints, values = typing.get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        values[field.name] = value_of(hints[field.name], text)
    return kind(**values)


def value_of(hint, text):
    parts = [part for part in typing.get_args(hint) if part not in (type(None), ...)]
    if typing.get_origin(hint) is tuple:
        return tuple(value_of(part, text) for part in parts)
    if typing.get_origin(hint) is dict:
        return {text: text}
    if parts:
        return value_of(parts[-1], text)
    return (
        filled(hint, text) if dataclasses.is_dataclass(hint) else {str: text, float: 987654.5, int: 1, bool: True}[hint]
    )


def fields_holding(value, wanted, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields_holding(item, wanted, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields_holding(item, wanted, path)}
    return {path.rpartition(".")[2]} if wanted in str(value) else set()


def test_without_data_only_the_listed_fields_keep_a_text_or_a_number():
    bare = strict_json.plain(sharing.without_data(filled(records.Report, '"/home/ada/private"')))
    about_the_code = {"file", "function", "module", "module_type", "op", "dtype", "node", "role", "seen", "summary"}
    about_the_machine = {"device", "packages", "autocast"}
    from_closed_sets = {"stage", "phase", "cause", "value", "kind", "outcome", "effect", "verdict", "replay", "weights"}
    assert fields_holding(bare, "private") == about_the_code | about_the_machine | from_closed_sets | {
        "words",
        '"/home/ada/private"',
    }
    assert fields_holding(bare, "987654") == {"loss", "grad_norm", "learning_rate", "loss_scale", "plane", "by_sample"}


def test_without_data_no_home_folder_or_string_of_the_code_is_left():
    line = 'rows = load("/home/ada/patients.csv")["ada"].to("cuda") / [0.25, 1.5, 2.5, 3.5]  # ada'
    birth = records.Birth(file="/home/ada/library/data.py", source=line, expression=line[7:37])
    bare = sharing.without_data(records.Report(birth=birth)).birth
    assert (bare.file, bare.expression) == ("data.py", f'load("{"*" * 22}")')
    assert bare.source == f'rows = {bare.expression}["***"].to("cuda") / [{"*" * 19}]'


@pytest.mark.parametrize("code", ['score("""Patient Ada,\nborn 1970""")', 'born 1970 """ and score(x) + """ Ada'])
def test_without_data_no_part_of_a_string_of_several_lines_is_left(code):
    bare = sharing.without_data(records.Report(birth=records.Birth(source=code, expression=code))).birth
    assert not any(word in bare.source + bare.expression for word in ("Ada", "1970"))


def test_the_summary_to_paste_names_no_item_and_no_outer_folder_and_keeps_the_code():
    source = 'y = torch.cat(load("/home/ada/scans/")) /n/ 2'
    sample = records.Sample(
        position=1,
        dataset_index="patient-021",
        name="lovelace_017.png",
        fields={"note": "born in 1815", "label": "cat"},
        files=("/home/ada/scans/lovelace_017.png",),
    )
    report = records.Report(
        detail="`spread` is 0 for 'patient-021', in `torch.cat`.",
        birth=records.Birth(file="/home/ada/lib/net.py", line=3, source=source, column=4, end_column=13),
        notes=(r"It was read from C:\Users\ada\scans\lovelace_017.png, and ~/ada/cache/stats.pt.",),
        samples=(sample,),
        fixes=(records.Fix(summary="leave out items lovelace_017.png, byron_002.png", items=("byron_002.png",)),),
    )

    text = markdown.render(sharing.for_pasting(report))

    assert not [word for word in ("ada", "lovelace", "byron", "patient", "1815", "Users") if word in text]
    assert f'y = torch.cat(load("{"*" * 16}")) /n/ 2\n    ^^^^^^^^^\n' in text
    assert all(kept in text for kept in ("`net.py:3`", "`spread` is 0", "`torch.cat`", "stats.pt", "batch: 1"))


TABLE = """
table = torch.tensor([[7000000.0 + row, 1] for row in range(2000)])
table[41, 1] = 0
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    batch = {}
    update((model(batch[:, :1]) * 1e-7 / batch[:, 1:]).pow(2).mean(), optimizer)
"""
DRAWS = {
    "rows": "table[torch.arange(8) * 200 + 40 + step]",
    "a slice with a stride": "table[40 + step :: 250]",
    "rows of a table that the step computes": "(table * 1)[torch.arange(8) * 200 + 40 + step]",
    "a slice of a shuffled table": "table[torch.arange(2000).roll(-40 - step)][:1]",
    "a statistic of the table": "table[40 + step :: 250] * (table / table.abs().amax(0)).amax(0)",
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_full_export_holds_the_batch_and_not_the_table(draw, tmp_path):
    report_of(tmp_path, TABLE.format(DRAWS[draw]), incident=True, out=tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "-o", str(tmp_path / "sent")]) == 0
    (packed,) = tmp_path.glob("sent/*.zip")
    with zipfile.ZipFile(packed) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert 1 <= sum(struct.pack("<f", 7000000 + row) in everything for row in range(2000)) <= 9
    assert main(["replay", str(packed)]) == 0
