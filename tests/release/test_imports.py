import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / each for each in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
MODULES = {
    "apache-airflow": "airflow",
    "apache-airflow-task-sdk": "airflow",
    "openlineage-python": "openlineage",
    "pyjwt": "jwt",
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            yield from (name.partition(".")[0] for name in names)


def declared(*extras):
    project = SETTINGS["project"]
    requirements = [
        *project["dependencies"],
        *(each for extra in extras for each in project["optional-dependencies"][extra]),
    ]
    return {MODULES.get(name := re.split("[<>=]", each)[0], name) for each in requirements}


def imported(packages):
    found = {name for package in packages for file in package.rglob("*.py") for name in imported_by(file)}
    beside = {file.stem for package in packages for file in package.rglob("*.py") if "demo" in file.parts}
    return found - sys.stdlib_module_names - {package.name for package in PACKAGES} - beside


def test_what_is_declared_is_what_is_imported():
    assert imported(PACKAGES[:3]) == declared("ui", "openlineage")
    assert imported(PACKAGES[3:]) <= declared("conformance")
