"""Settings of the tables of results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.core.config import define_option


@dataclass(frozen=True)
class TableConfig:
    title: str = define_option("Word error rates", "the table's heading")
    measure: Literal["WER", "PER"] = define_option("WER", "PER if the words are phones")


@dataclass(frozen=True)
class ResultsConfig(TableConfig):
    write_to: Path | None = define_option(None, "a directory to write RESULTS and report.html into")
