"""Puts the lessons, exercises, templates and docs into the wheel. An editable install uses the checkout's own."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CourseFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        sys.path.insert(0, self.root)
        from course_lib.course import course_files

        for name in course_files(Path(self.root)):
            build_data["force_include"][str(name)] = f"course_lib/_course/{name.as_posix()}"
