import importlib.util
import json
import platform
import subprocess
import sys

import torch

from whynan.backend import environment


def test_names_the_versions_and_is_plain_text():
    facts = environment.collect()

    assert facts["python"] == platform.python_version()
    assert facts["torch"] == torch.__version__
    assert {"cuda", "device", "numpy", "deterministic_algorithms"} <= facts.keys()
    assert all(type(value) is str for value in facts.values())


def test_a_changed_flag_is_the_only_difference():
    before = environment.collect()
    torch.set_default_dtype(torch.float64)
    try:
        after = environment.collect()
    finally:
        torch.set_default_dtype(torch.float32)

    assert environment.differences(before, after) == [("default_dtype", "float32", "float64")]


def test_differences_include_keys_that_one_side_lacks():
    rows = environment.differences(
        {"torch": "2.6", "cudnn": "9", "cpu": "x"}, {"torch": "2.7", "cpu": "x", "peft": "1"}
    )

    assert rows == [("torch", "2.6", "2.7"), ("cudnn", "9", "(absent)"), ("peft", "(absent)", "1")]


def test_only_listed_variables_are_read(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("USER", "someone-private")

    facts = environment.collect()

    assert facts["NVIDIA_TF32_OVERRIDE"] == "0"
    assert "someone-private" not in json.dumps(facts)


def test_works_where_torch_cannot_be_imported():
    script = "import sys; sys.modules['torch'] = None; import whynan.backend.environment as e; print(*e.collect())"

    keys = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "python" in keys
    assert "torch" not in keys


def test_a_run_names_the_packages_whose_own_files_it_imported(tmp_path, monkeypatch):
    site, source, project = (tmp_path / name for name in ("site-packages", "checkout", "project"))
    editable = json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}})
    packages = {
        "Probe_Images": ({"RECORD": "probe_pil.py,,\n"}, site / "probe_pil.py"),
        "probe_editable": ({"RECORD": "hook.pth,,\n", "direct_url.json": editable}, source / "probe_editable.py"),
        "probe_unlisted": ({"top_level.txt": "probe_other_name\n"}, site / "probe_other_name.py"),
        "probe_damaged": ({"RECORD": "hook.pth,,\n", "direct_url.json": "{"}, site / "probe_damaged.py"),
        "probe_shadowed": ({"RECORD": "probe_shadowed.py,,\n"}, project / "probe_shadowed.py"),
        "probe_unused": ({"RECORD": "probe_unused.py,,\n"}, None),
    }
    for folder in (site, source, project):
        folder.mkdir()
    for name, (files, module) in packages.items():
        (about := site / f"{name}-1.2.dist-info").mkdir()
        for file, text in (files | {"METADATA": f"Name: {name}\nVersion: 1.2\n"}).items():
            (about / file).write_text(text)
        if module is not None:
            # It stays lazy, and fails if anything wakes it.
            module.write_text("raise SystemExit")
            spec = importlib.util.spec_from_file_location(module.stem, module)
            monkeypatch.setitem(sys.modules, module.stem, lazy := importlib.util.module_from_spec(spec))
            importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    monkeypatch.setattr(sys, "path", [str(site), *sys.path])

    facts, names = environment.of_this_run()

    found = {name: facts[name] for name in names if name.startswith("probe")}
    assert found == dict.fromkeys(("probe-editable", "probe-images", "probe-unlisted"), "1.2")
    assert "pytest" in names and facts["torch"] == torch.__version__ and str(tmp_path) not in json.dumps(facts)
