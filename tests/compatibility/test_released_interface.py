"""Every command, option, scenario key, result key and Python name of version 0.1.0 still exists.

These tests use only the public interface and no shared helper, so that a restructuring leaves them unchanged.
"""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import photorail

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((ROOT / "tests" / "data" / "released_interface.json").read_text())
OPTICAL = ROOT / "examples" / "perlmutter.yaml"
PACKETS = {
    "cluster": {"gpus_per_domain": 1},
    "jobs": [{"collective": "all-reduce", "size": "100kB", "ranks": 4}],
    "engine": {"fidelity": "packet"},
}
LIVE = ROOT / "tests" / "data" / "format-v1" / "live.yaml"


def run_cli(*arguments):
    command = [sys.executable, "-m", "photorail", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout


RESULT_BUILDERS = {
    "simulate": lambda: json.loads(run_cli("simulate", OPTICAL, "--json")),
    "simulate at packet fidelity": lambda: photorail.simulate(PACKETS).to_dict()["packet"],
    "compare rows": lambda: photorail.compare(OPTICAL).rows(),
    "cost": lambda: photorail.cost(OPTICAL).to_dict(),
    "calibrate": lambda: photorail.calibrate(OPTICAL, ["fabric.kind=rails"], steps=[(None, "5s")]).to_dict(),
    "sweep": lambda: photorail.sweep(OPTICAL, {"fabric.reconfig": ["1ms"]}, workers=1).rows(),
    "run": lambda: json.loads(run_cli("run", "--scenario", LIVE, "--emulate", "--json", "--", "true")),
}


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        nested = {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}{key}.")}
        return {f"{prefix}{key}" for key in value} | nested
    return set()


def is_unknown_key(section, key):
    """`section` is a dotted path, in which `0` is a list's entry and `0:kind` a job of that kind."""
    document = {key: None}
    for name in reversed(section.split(".") if section else []):
        index, _, job_kind = name.partition(":")
        if job_kind:
            document = {job_kind: None} | document
        document = [document] if index == "0" else {name: document}
    try:
        photorail.load(document)
    except photorail.InputError as error:
        return "unknown key" in str(error)
    return False


@pytest.mark.parametrize(("command", "options"), RELEASED["commands"].items(), ids=list(RELEASED["commands"]))
def test_command_has_its_released_options(command, options):
    listed = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", run_cli(*command.split(), "--help")))
    assert set(options) <= listed


@pytest.mark.parametrize(("section", "keys"), RELEASED["scenario_keys"].items(), ids=list(RELEASED["scenario_keys"]))
def test_section_accepts_its_released_keys(section, keys):
    assert is_unknown_key(section, "not_a_key")
    assert [key for key in keys if is_unknown_key(section, key)] == []


@pytest.mark.parametrize(("name", "parameters"), RELEASED["python_names"].items(), ids=list(RELEASED["python_names"]))
def test_python_name_has_its_released_parameters(name, parameters):
    target = pkgutil.resolve_name(name)
    assert callable(target)
    if parameters:
        assert [
            parameter for parameter in inspect.signature(target).parameters if parameter in parameters
        ] == parameters


@pytest.mark.parametrize("name", RESULT_BUILDERS)
def test_result_has_its_released_keys(name):
    assert set(RELEASED["result_keys"][name]) <= list_key_paths(RESULT_BUILDERS[name]())


@pytest.mark.parametrize(("section", "presets"), RELEASED["presets"].items())
def test_released_presets_load(section, presets):
    scenario = {"jobs": [{"model": "llama3.1-8b", "seq_len": 1024, "global_batch": 1}]}
    for preset in presets:
        assert isinstance(photorail.load(scenario, {section: preset}), photorail.Scenario)


def test_importing_photorail_torch_registers_the_backend():
    program = (
        "import photorail.torch, torch.distributed as dist;"
        "print('photorail' in dist.Backend.backend_list, callable(photorail.torch.mode))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "True"]
