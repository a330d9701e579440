"""A recipe's directory: run.sh has its own stages, and recipe.yaml its defaults."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import build_config, define_option
from steps_py.core.errors import SenoneError, format_suggestion, require_files
from steps_py.core.machine import RESOURCE_ROOT
from steps_py.core.options import parse_options
from steps_py.core.systems import FMLLR_STAGE, SYSTEMS
from steps_py.core.text import read_text

LOCAL_DIR = RESOURCE_ROOT / "local"
_DEFINITION_FILE = "recipe.yaml"
_STAGE_HEADER = re.compile(r'^if should_run_stage (\d+) "(.*?)"', re.MULTILINE)


@dataclass(frozen=True)
class RecipeDefinition:
    """The keys of recipe.yaml. Paths are relative to the work directory."""

    systems: tuple[str, ...] = define_option(
        ("mono", "tri1", "tri2", "tri3", "dnn", "dnn_mmi"), "the default of --systems"
    )
    lm: Path | None = define_option(None, "the ARPA file that stage 0 writes")
    lm_text: Path | None = define_option(None, "the text for the LM that stage 0 writes")
    word_map: Path | None = define_option(None, "the --word-map of scoring")
    has_phone_transcripts: bool = define_option(False, "the words are phones, scored as PER")
    has_lexicon: bool = define_option(True, "if false, --subwords is the default without --lexicon")
    imports_kaldi_setup: bool = define_option(False, "it starts from a GMM, and not from audio")
    train_sets: tuple[str, ...] = define_option((), "the default of --train-sets")
    dev_sets: tuple[str, ...] = define_option((), "the default of --dev-sets")
    test_sets: tuple[str, ...] = define_option((), "the default of --test-sets")


@dataclass(frozen=True)
class Recipe:
    directory: Path
    definition: RecipeDefinition

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def first_shared_stage(self) -> int:
        return FMLLR_STAGE if self.definition.imports_kaldi_setup else 1


def list_built_in_recipes() -> list[str]:
    return sorted(path.parent.name for path in RESOURCE_ROOT.glob(f"egs/*/{_DEFINITION_FILE}"))


def check_name(kind: str, name: str, known_names: Collection[str]) -> None:
    if name not in known_names:
        raise SenoneError(f"there is no {kind} {name}; {format_suggestion(name, known_names)}")


def load_recipe(name_or_path: str) -> Recipe:
    """Return the built-in recipe of that name, or else the recipe in that directory."""
    directory, built_in_names = Path(name_or_path), list_built_in_recipes()
    if name_or_path in built_in_names or not directory.is_dir():
        check_name("recipe", name_or_path, built_in_names)
        directory = RESOURCE_ROOT / "egs" / name_or_path
    require_files(directory, "a recipe", "run.sh", _DEFINITION_FILE)
    directory = directory.resolve()
    options = parse_options(["--config", str(directory / _DEFINITION_FILE)], [RecipeDefinition])
    return Recipe(directory, build_config(RecipeDefinition, options.settings))


def print_recipe_help(name_or_path: str) -> None:
    """Print the recipe's systems and stages."""
    recipe = load_recipe(name_or_path)
    names = ", ".join(list_built_in_recipes())
    print(f"\nrecipes: {names}, or a recipe's directory (default: demo)\n\nsystems:")
    for name, system in SYSTEMS.items():
        print("*" if name in recipe.definition.systems else " ", f"{name:13}{system.description}")
    shared_stages = _read_stage_titles(LOCAL_DIR / "stages.sh")
    titles = {n: title for n, title in shared_stages.items() if n >= recipe.first_shared_stage}
    print(f"\nstages of {recipe.name}:")
    for number, title in sorted((titles | _read_stage_titles(recipe.directory / "run.sh")).items()):
        print(f"{number:4}  {title}")


def _read_stage_titles(script: Path) -> dict[int, str]:
    return {int(number): title for number, title in _STAGE_HEADER.findall(read_text(script))}
