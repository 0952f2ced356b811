import re
import runpy

import fl_lightning
from tests.jobs import REPOSITORY


def test_the_settings_reference_is_current():
    generator = runpy.run_path(str(REPOSITORY / "docs/generate_settings.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/generate_settings.py"


def test_the_api_reference_is_current_and_whole():
    generator = runpy.run_path(str(REPOSITORY / "docs/generate_api.py"))
    text = generator["PAGE"].read_text()
    assert text == generator["page"](), "run docs/generate_api.py"
    assert sorted(re.findall(r"^### `(\w+)`", text, re.MULTILINE)) == sorted(fl_lightning.__all__)


def test_links_between_pages_lead_somewhere():
    def leads_somewhere(path, anchor):
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    links = [
        (page.parent / (target or page.name), anchor)
        for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert len(links) > 5
    assert [link for link in links if not leads_somewhere(*link)] == []
