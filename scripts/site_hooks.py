"""Hooks by which MkDocs lays the site out as the repository is, so that one link serves both.

The navigation is the README's table. Each source file or folder that a page links to gets a page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=\))")
SHOWN_AS_THEY_ARE = (".md", ".png", ".svg")


def on_config(config):
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    config.nav = [{"Overview": "README.md"}]
    for group, cell in re.findall(r"^\| (.+?) \| (\[.+) \|$", manual, re.MULTILINE):
        pages = re.findall(r"\[(.+?)\]\((.+?)\)", cell)
        config.nav.append({group: [{title: path} for title, path in pages]})


def source_behind(link, page):
    """The path in the repository that a link names, if that exists and is no page or picture."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))
    return path if not path.endswith(SHOWN_AS_THEY_ARE) and (ROOT / path).exists() else None


def listing(path):
    blocks = ["---\nsearch:\n  exclude: true\n---", f"# {path}"]
    is_folder = (ROOT / path).is_dir()
    for file in sorted((ROOT / path).iterdir()) if is_folder else [ROOT / path]:
        if file.is_file():
            blocks += [f"## {file.name}"] if is_folder else []
            blocks.append(f"````{file.suffix[1:]}\n{file.read_text(encoding='utf-8')}````")
    return "\n\n".join(blocks)


def on_files(files, config):
    paths = ["README.md", "CHANGELOG.md"]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        paths += [f"docs/{file.src_uri}"] if file.src_uri.endswith(SHOWN_AS_THEY_ARE) else []
    for path in paths:
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    sources = {
        source_behind(link, page)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for path in sorted(sources - {None}):
        page = File.generated(
            config, f"{path}.md", content=listing(path), inclusion=InclusionLevel.NOT_IN_NAV
        )
        files.append(page)


def on_page_markdown(markdown, page, **_):
    def target(match):
        return f"{match[0].rstrip('/')}.md" if source_behind(match[0], page.file) else match[0]

    return markdown if page.file.generated_by else LINK.sub(target, markdown)
