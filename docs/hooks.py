"""Brings the notebooks and CONTRIBUTING.md, which lie outside this folder, into the site.

Links are written for the repository, so that they work there too. The notebooks become Markdown,
whose links MkDocs checks and whose text it searches. They are not run.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    def add(path: str, content: str | bytes) -> None:
        files.append(File.generated(config, path, content=content))

    add("CONTRIBUTING.md", (ROOT / "CONTRIBUTING.md").read_text("utf-8").replace("](docs/", "]("))
    for notebook in sorted((ROOT / "notebooks").glob("*.ipynb")):
        names = {"unique_key": notebook.stem}
        text, resources = MarkdownExporter().from_filename(str(notebook), names)
        text = text.replace(' border="1" class="dataframe"', "")  # The theme styles plain tables.
        add(f"notebooks/{notebook.stem}.md", text.replace("](../docs/", "](../"))
        for name, picture in resources["outputs"].items():
            add(f"notebooks/{name}", picture)


def on_page_markdown(markdown: str, **_: object) -> str:
    """A link that leaves this folder leads to one of those pages, which is now a level nearer."""
    markdown = re.sub(r"\.\./(notebooks/[\w-]+)\.ipynb", r"\1.md", markdown)
    return markdown.replace("../CONTRIBUTING.md", "CONTRIBUTING.md")
