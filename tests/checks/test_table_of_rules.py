"""The table of findings, its page in the manual and the ids in the source agree."""

import ast
import re
from string import Formatter

import pytest
from jobs import ROOT

from anyrank.checks.findings import Finding, Findings
from anyrank.checks.report import format_findings, format_json
from anyrank.checks.rules import RULES
from anyrank.checks.scripts.result import Result
from anyrank.trainers.checkpoint import migrations
from anyrank.trainers.locations import SourceLocation

FILES = [file for folder in ("anyrank", "trainers") for file in (ROOT / folder).rglob("*.py")]
SOURCE = "\n".join(file.read_text() for file in FILES if file.parent.name != "rules" and file.name != "migrations.py")
STILL_GIVEN = RULES.keys() - {"unrepeatable-result"}  # That one is now refused, in other words.
ID = "([a-z]+(?:-[a-z]+)*)"


def fields_of(rule):
    fields = [field for _, field, _, _ in Formatter().parse(rule.problem + rule.fix) if field]
    return {field.partition(".")[0] for field in fields} - {"at_other"}


def test_the_page_has_each_id_once():
    page = (ROOT / "docs/reference/findings.md").read_text()
    rows = re.findall(rf"(?m)^\| `{ID}`( \(warning\))? \|", page)
    assert sorted(rows) == sorted((name, "" if rule.is_error else " (warning)") for name, rule in RULES.items())


def test_the_source_uses_the_ids_of_the_table_and_no_others():
    uses = [
        rf'(?:\.report|Finding\.of|\.warn|\.warn_once|\.on_warning)(?:\(|, )\s*"{ID}"',
        rf'\brule = "{ID}" if .* else "{ID}"',
        rf'\bwarnings(?:\[| = {{)"{ID}"',
    ]
    used = {name for use in uses for match in re.finditer(use, SOURCE) for name in match.groups()}
    assert used == RULES.keys()


def test_each_use_gives_the_details_that_its_rule_names():
    calls = [node for file in FILES for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    uses = [call for call in calls if getattr(call.func, "attr", "") in ("report", "of") and call.args]
    uses = [call for call in uses if isinstance(call.args[0], ast.Constant)]
    assert uses
    for use in uses:
        given = {keyword.arg for keyword in use.keywords} - {"fix", "is_error"}
        if None not in given:  # That stands for **details.
            assert given == fields_of(RULES[use.args[0].value]), ast.unparse(use)


def test_a_report_shows_the_id_and_keeps_the_error_of_a_line():
    line = SourceLocation("net.py", 3)
    findings = Findings()
    findings.report("unused-attribute", line, attribute="Net.prior")
    findings.report("plain-attribute", line, SourceLocation("net.py", 9), attribute="Net.prior")
    result = Result(list(findings))
    assert re.findall(r"Id: (.*)", format_findings(result)) == ["plain-attribute"]
    assert '"id": "plain-attribute"' in format_json(result)
    assert "on the GPU at net.py:9" in format_json(result)


@pytest.mark.parametrize(
    "name", [name for ids in migrations.IDS_OF_KINDS.values() for name in ids.values() if name in STILL_GIVEN]
)
def test_a_finding_of_version_1_gets_its_id(name):
    finding = Finding.of(name, SourceLocation("net.py", 3), **dict.fromkeys(fields_of(RULES[name]), ""))
    assert migrations._key_with_id(f"{finding.kind} at net.py:3", str(finding)) == f"{name} at net.py:3"
    assert migrations._key_with_id("codes", "codes differs") == "replicas at codes"
