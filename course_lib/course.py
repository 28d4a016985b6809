"""Finds the course's files, and copies them to a learner's folder."""

import shutil
from pathlib import Path

from course_lib.errors import UsageError

FIRST_LESSON = "notebooks/00_tour.ipynb"
_PACKAGE = Path(__file__).parent
_PARTS = ("README.md", "LICENSE", "conftest.py", "docs", "exercises", "notebooks", "slurm", "solutions", "templates")
_LEFT_BEHIND = {"scripts", "__pycache__", ".ipynb_checkpoints"}


def course_files(source: Path) -> list[Path]:
    """Return what a wheel carries and a copy holds, relative to `source`."""
    found = (file for part in _PARTS for file in (source / part, *(source / part).rglob("*")) if file.is_file())
    return sorted(name for file in found if not _LEFT_BEHIND & set((name := file.relative_to(source)).parts))


def installed_course() -> Path:
    """Return the files that came in the wheel, or the checkout from which the package was installed."""
    return _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent


def is_checkout(folder: Path) -> bool:
    return all((folder / name).is_file() for name in (FIRST_LESSON, "pyproject.toml", "course_lib/__init__.py"))


def copy_course(target: Path) -> tuple[int, int]:
    """Add the files that `target` lacks. Return how many were added, and how many were kept although they differ."""
    source, added, kept = installed_course(), 0, 0
    try:
        for name in course_files(source):
            file, copy = source / name, target / name
            if copy.exists() or copy.is_symlink():
                kept += not (copy.is_file() and copy.read_bytes() == file.read_bytes())
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            partial = copy.with_name(copy.name + ".partial")  # half a file would be kept as the learner's own
            shutil.copyfile(file, partial).rename(copy)
            added += 1
    except OSError as error:
        raise UsageError(f"Cannot copy the course to `{target}`: {error.strerror}.") from None
    _link_library(target / "course_lib")
    return added, kept


def _link_library(link: Path) -> None:
    """The lessons link to the library's source. A copy of it would go stale, and could hide the installed one."""
    try:
        if link.is_symlink() and link.readlink().name == _PACKAGE.name:
            link.unlink()
        link.symlink_to(_PACKAGE, target_is_directory=True)
    except OSError:
        pass  # something else has that name, or this file system has no links
