import typer

from edgekit.cli import options
from edgekit.cli.console import print_json


def doctor(json: options.Json = False) -> None:
    """Check that this machine is ready, and print the command that fixes each problem."""
    from dataclasses import asdict

    from edgekit.jetson.doctor import check_installation

    findings = list(check_installation())
    ready = all(finding.status != "problem" for finding in findings)
    if json:
        print_json({"ready": ready, "checks": [asdict(finding) for finding in findings]})
    else:
        # A table would wrap the commands, which could then not be pasted into a shell.
        for finding in findings:
            print(f"{finding.status:8}{finding.check:13}{finding.detail}")
            if finding.fix:
                print(f"{'':21}$ {finding.fix}")
    raise typer.Exit(0 if ready else 1)
