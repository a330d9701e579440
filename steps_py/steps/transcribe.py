"""The command that prints the text of audio files."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from steps_py.api.errors import AudioError
from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.core.progress import log_message
from steps_py.models.layout import is_network_dir
from steps_py.steps.settings import TranscribeSettings

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")


def transcribe_files(
    model_dir: Path, files: list[Path], settings: TranscribeSettings = TranscribeSettings()
) -> int:
    """Print `name words` for each audio file.

    MODEL_DIR is a model directory or a bundle. The features, the search and the LM weight are
    those that the model was scored with on dev. A file that cannot be read is reported, the
    others are transcribed, and the exit status is 1.
    """
    from steps_py.api.bundle import describe_model
    from steps_py.api.recognizer import Recognizer

    description = describe_model(model_dir, settings.config, settings.features)
    if any(map(is_network_dir, description.list_model_directories())):
        from steps_py.kernels.device import configure_process

        configure_process(settings.compute)
    speakers = [files] if settings.config.speakers == "one" else [[path] for path in files]
    exit_status = 0
    with Recognizer(
        description, settings.compute, settings.model_code.trust_model_code
    ) as recognizer:
        pool = ThreadPoolExecutor(settings.compute.threads or count_available_cores())
        try:
            # A single speaker runs on the main thread, where Ctrl-C interrupts it.
            map_function = pool.map if len(speakers) > 1 else map
            results = chain.from_iterable(map_function(recognizer.transcribe_files, speakers))
            for name, result in zip(format_names(files), results, strict=True):
                if isinstance(result, SenoneError):
                    prefix = "" if isinstance(result, AudioError) else f"{name}: "
                    log_message(f"senone transcribe: {prefix}{result}")
                    exit_status = 1
                else:
                    print(name, *(word.text for word in result.words), flush=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return exit_status


def format_names(files: list[Path]) -> list[str]:
    r"""Return each file's stem, or its path if stems clash, with control characters escaped.

    >>> format_names([Path("a/x.wav"), Path("b/x.wav"), Path("b/y\n1.wav")])
    ['a/x.wav', 'b/x.wav', 'y\\n1']
    """
    stem_counts = Counter(path.stem for path in set(files))
    names = (path.stem if stem_counts[path.stem] == 1 else str(path) for path in files)
    return [_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], name) for name in names]
