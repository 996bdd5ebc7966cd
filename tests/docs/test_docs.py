"""A Python example in the docs is a whole Dag file, or an excerpt of the tested file that its first line names."""

import dataclasses
import re
from pathlib import Path

import taskiter_runner
from taskiter_runner import ItemPolicy, cli, options, testing

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{page.stem.replace('-', '_')}_{number}.py": code
    for page, text in PAGES.items()
    if page.stem != "tutorial"  # It has tests of its own.
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}
EXCERPTS = {
    name: match for name, code in EXAMPLES.items() if (match := re.match(r"# (\S+\.py)\n(.*)", code, re.DOTALL))
}


def test_every_dag_in_the_docs_succeeds(stack):
    published = stack.publish({name: code for name, code in EXAMPLES.items() if name not in EXCERPTS})
    assert "usage_0.py" in published
    assert [name for name, dag_ids in published.items() if not dag_ids] == []
    runs = [stack.trigger(dag_id) for dag_ids in published.values() for dag_id in dag_ids]
    assert [run.explain() for run in runs if run.wait().state != "success"] == []


def test_every_excerpt_is_in_its_file():
    def lines(code):
        return "\n".join(line.strip() for line in code.splitlines() if line.strip())

    assert EXCERPTS
    assert [
        name for name, match in EXCERPTS.items() if lines(match[2]) not in lines((ROOT / match[1]).read_text())
    ] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page], flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", PAGES[page])
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_every_link_leads_to_a_file_and_to_a_heading_in_it():
    assert [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_every_page_is_linked_from_the_readme_and_every_recipe_from_its_page():
    for index, files in (("README.md", "docs/*.md"), ("docs/recipes.md", "examples/recipes/*.py")):
        assert set(ROOT.glob(files)) - {target for target, _ in links(ROOT / index)} == set()


def test_every_public_name_is_documented():
    def missing(page, names):
        return [name for name in names if not re.search(rf"^\| \[?`{name}\b", PAGES[ROOT / page], re.MULTILINE)]

    commands = [f"taskiter {name}" for name in cli.COMMANDS]
    assert missing("docs/reference.md", [*taskiter_runner.__all__, *testing.__all__, *commands]) == []
    assert missing("docs/item-policy.md", [field.name for field in dataclasses.fields(ItemPolicy)]) == []


def test_every_option_is_documented_with_its_default():
    text = PAGES[ROOT / "docs/deployment.md"]
    assert [str(option) for option in options.ALL if f"| `{option}` | `{option.default}` |" not in text] == []
