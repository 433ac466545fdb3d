"""Imports go one way."""

import ast
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parents[1]


def imports_between_packages():
    graph = nx.DiGraph()
    for base, package in [(ROOT, "qpasses"), (ROOT / "rules", "qpasses_rules")]:
        for path in (base / package).rglob("*.py"):
            importer = path.relative_to(base).with_suffix("").parts[:2]
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("qpasses"):
                    imported = ((*node.module.split("."), one.name)[:2] for one in node.names)
                    graph.add_edges_from((importer, one) for one in imported if one != importer)
    return graph


def test_no_two_packages_import_each_other():
    assert list(nx.simple_cycles(imports_between_packages())) == []


def test_the_framework_knows_no_rule():
    edges = imports_between_packages().edges
    assert [
        edge for edge in edges if (edge[0][0], edge[1][0]) == ("qpasses", "qpasses_rules")
    ] == []
