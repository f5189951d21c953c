"""The `.pth` file runs in every Python process of an environment, so it must not affect other programs."""

import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT, run_command

INSTALL_HOOK = f"import site, sys; site.addsitedir({str(ROOT / 'site_hooks')!r})\n"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("train.py", "0"), ("lm_eval", "1 _norglm_lm_eval"), ("/venv/bin/lm-eval", "1 _norglm_lm_eval")],
)
def test_only_the_harness_command_gets_a_module_and_a_finder(argument, expected):
    code = f"import site, sys; modules = set(sys.modules); finder_count = len(sys.meta_path)\n{INSTALL_HOOK}"
    code += "new_modules = [name for name in set(sys.modules) - modules if not name.startswith('encodings.')]\n"
    code += "print(len(sys.meta_path) - finder_count, *new_modules)"
    assert run_command([sys.executable, "-S", "-c", code, argument]).stdout.strip() == expected


def test_finding_the_models_without_importing_them_keeps_the_harness_working():
    code = f"""{INSTALL_HOOK}
import importlib.util
importlib.util.find_spec("lm_eval.models")
from lm_eval.api.registry import model_registry
assert len(model_registry) == 0
import lm_eval.models
assert "hf" in model_registry and "norglm" in model_registry
"""
    run_command([sys.executable, "-c", code, "lm_eval"])


def test_a_harness_without_the_registry_is_still_imported(tmp_path):
    (tmp_path / "lm_eval/models").mkdir(parents=True)
    (tmp_path / "lm_eval/__init__.py").touch()
    (tmp_path / "lm_eval/models/__init__.py").write_text("print('imported')")
    code = f"{INSTALL_HOOK}import lm_eval.models"
    assert run_command([sys.executable, "-c", code, "lm_eval"], cwd=tmp_path).stdout == "imported\n"


def test_the_wheel_has_the_hook(tmp_path):
    (wheel_path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {"norglm_lm_eval.pth", "_norglm_lm_eval.py"} <= set(wheel.namelist())
