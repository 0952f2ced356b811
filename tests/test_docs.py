import re
import runpy

from tests.jobs import REPOSITORY


def test_the_settings_reference_is_current():
    generator = runpy.run_path(str(REPOSITORY / "docs/generate_settings.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/generate_settings.py"


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert len(links) > 5
    assert [link for link in links if not link.exists()] == []
