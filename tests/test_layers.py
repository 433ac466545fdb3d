"""Imports go one way, in the order that the architecture page lists the parts."""

import ast
import re
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORK, RULES = ROOT / "qpasses", ROOT / "rules" / "qpasses_rules"


def imports_in(folder):
    """Yield the dotted names of each module and of something that it imports, as lists."""
    top = next(package for package in (FRAMEWORK, RULES) if folder.is_relative_to(package)).parent
    for path in folder.rglob("*.py"):
        importer = list(path.relative_to(top).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((importer, f"{prefix}{alias.name}".split(".")) for alias in node.names)


def documented_order(package):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.split(f"`{package.relative_to(ROOT).as_posix()}/`\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return re.findall(r"`(\w+)`", " ".join(first_cells))


@pytest.mark.parametrize("package", [FRAMEWORK, RULES], ids=lambda package: package.name)
def test_each_part_is_documented_and_imports_only_from_those_above_it(package):
    order = documented_order(package)
    parts = {
        path.relative_to(package).parts[0].removesuffix(".py") for path in package.rglob("*.py")
    }
    assert set(order) == parts - {"__init__", "__main__"}
    upward = {
        (".".join(importer), imported[1])
        for importer, imported in imports_in(package)
        if imported[0] == package.name
        and {importer[1], *imported[1:2]} <= set(order)
        and imported[1:]
        and order.index(imported[1]) > order.index(importer[1])
    }
    assert upward == set()


def test_the_framework_knows_no_rule():
    assert [pair for pair in imports_in(FRAMEWORK) if pair[1][0] == RULES.name] == []


def test_no_two_targets_import_each_other():
    between = nx.DiGraph(
        (importer[2], imported[2])
        for importer, imported in imports_in(RULES / "targets")
        if imported[:2] == [RULES.name, "targets"] and imported[2] != importer[2]
    )
    assert len(between) > 5 and list(nx.simple_cycles(between)) == []
