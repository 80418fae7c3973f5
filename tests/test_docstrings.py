"""Each module, class and public function says what it is for. ruff's own check passes over private modules."""

import ast

from support.jobs import ROOT

MODULES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")}


def nodes(kind):
    return [(path, node) for path, module in MODULES.items() for node in module.body if isinstance(node, kind)]


def test_modules_classes_and_public_functions_have_docstrings():
    functions = [(path, node) for path, node in nodes(ast.FunctionDef) if not node.name.startswith("_")]
    wanted = [*MODULES.items(), *nodes(ast.ClassDef), *functions]
    assert [f"{path} {getattr(node, 'name', '')}" for path, node in wanted if not ast.get_docstring(node)] == []


def test_a_public_method_has_a_docstring_unless_it_implements_another():
    classes = [(path, node) for path, node in nodes(ast.ClassDef) if not node.bases and not node.name.startswith("_")]
    methods = [(path, each) for path, node in classes for each in node.body if isinstance(each, ast.FunctionDef)]
    protocols = [node for _, node in nodes(ast.ClassDef) if "Protocol" in map(ast.unparse, node.bases)]
    implemented = {each.name for node in protocols for each in node.body if isinstance(each, ast.FunctionDef)}
    assert [
        f"{path} {method.name}"
        for path, method in methods
        if not (method.name.startswith("_") or method.decorator_list or method.name in implemented)
        and not ast.get_docstring(method)
    ] == []
