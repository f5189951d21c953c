"""Cluster containers may lack the harness, so only the modules that run its tasks may import it at module level."""

import ast

from tests.support import ROOT


def read_imported_names(path):
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names | {name.partition(".")[0] for name in names}


def test_other_features_and_the_gpu_check_do_not_import_the_harness():
    imports_by_module = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): read_imported_names(path)
        for directory in ("norglm", "launch", "benchmarks", "tests")
        for path in (ROOT / directory).rglob("*.py")
    }
    dependents = {"lm_eval"}
    while added := {module for module, names in imports_by_module.items() if names & dependents} - dependents:
        dependents |= added
    allowed_prefixes = ("norglm.harness.", "norglm.evaluate.noreval.", "tests.harness.", "tests.evaluate.noreval.")
    assert "norglm.evaluate.noreval.stage" in dependents
    assert {module for module in dependents if not module.startswith(allowed_prefixes)} == {"lm_eval"}
