"""Every public function and class documents its arguments, its result and its exceptions."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "keras_mmunfold"
MODULES = sorted(PACKAGE.rglob("*.py"))
# Keras defines these methods, and a layer's class docstring describes its inputs and outputs.
KERAS_METHODS = {
    *("build", "call", "compute_output_shape", "compute_output_spec", "get_config", "from_config"),
    *("update_step", "update_state", "on_train_begin", "on_train_batch_end", "on_epoch_end"),
}


def list_parameters(function):
    arguments = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
    return [x.arg for x in arguments if x.arg not in ("self", "cls") and not x.arg.startswith("_")]


def list_missing_sections(function, docstring):
    missing = [
        f"Args: {name}" for name in list_parameters(function) if f" {name}:" not in docstring
    ]
    has_result = function.returns and ast.unparse(function.returns) != "None"
    if has_result and "Returns:" not in docstring and "Yields:" not in docstring:
        missing.append("Returns")
    raises = [ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Raise)]
    if any("NotImplementedError" not in x for x in raises) and "Raises:" not in docstring:
        missing.append("Raises")
    return missing


def find_violations(scope, class_docstring=""):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for section in list_missing_sections(node, class_docstring):
                yield f"{scope.name} lacks {section}"
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        decorators = {ast.unparse(decorator) for decorator in node.decorator_list}
        if "override" in decorators or (class_docstring and node.name in KERAS_METHODS):
            continue
        if not (docstring := ast.get_docstring(node)):
            yield f"{node.name} lacks a docstring"
        elif isinstance(node, ast.ClassDef):
            yield from find_violations(node, docstring)
        elif not decorators & {"property", "cached_property"}:
            for section in list_missing_sections(node, docstring):
                yield f"{node.name} lacks {section}"


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_public_definitions_are_documented(path):
    assert list(find_violations(ast.parse(path.read_text(encoding="utf-8")))) == []
