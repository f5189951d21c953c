import json

import typer

from norglm.cli.arguments import AsJson


def check_installation(as_json: AsJson = False) -> None:
    """Show this machine's devices, library versions, compiler and fast kernels, and the fix for each problem.

    The exit status is 1 if there is a problem that would stop a run.
    """
    from norglm.installation.checks import run_checks

    findings = list(run_checks())
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        subject_width = max(len(finding.subject) for finding in findings)
        for finding in findings:
            prefix = f"{finding.state:8} {finding.subject:{subject_width}}  "
            print(prefix + finding.detail)
            if finding.fix:
                print(" " * len(prefix) + finding.fix)
    raise typer.Exit(any(finding.state == "problem" for finding in findings))
