"""The options that select a dataset's files and interpret its label table."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class FileOptions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    exclude: list[Annotated[str, Field(pattern=r"[^./]")]] = []
    """skip the files and directories that match this glob, such as '*.png'; repeatable"""


class TableOptions(FileOptions):
    images: Path | None = None
    """base directory of the table's image paths (default: the table's directory)"""
    file_column: str | None = None
    """column that contains the image paths"""
    label_column: str | None = None
    """column that contains the labels"""
    split_column: str | None = None
    """column that contains train, val or test; none ignores the table's splits"""
    label_separator: str | None = Field(None, min_length=1)
    """separator between the labels in one cell, or none"""
    multi_label: bool = False
    """multi-label classification: an image may have any number of labels"""

    def get_table_flags(self) -> list[str]:
        """Return the flags that were set and that apply only to a table."""
        names = self.model_fields_set - {"multi_label", "exclude"}
        return sorted(f"--{name.replace('_', '-')}" for name in names)
