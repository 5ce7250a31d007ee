"""Finds a model's folder, which may need a download, and the file in it that holds its graph."""

import glob
import re
import reprlib
from collections.abc import Collection
from os import PathLike
from pathlib import Path

from packwell.errors import (
    Error,
    InvalidParameter,
    NotFound,
    Unauthorized,
    Unavailable,
    UnsupportedParameter,
)
from packwell.formats.huggingface.families.table import FAMILIES
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.sentence_modules import read_modules
from packwell.formats.huggingface.tensors import SHARD_INDEX, WEIGHTS
from packwell.formats.peft import beside
from packwell.formats.peft.files import CONFIG as ADAPTER_CONFIG
from packwell.formats.peft.files import FILES as ADAPTER_FILES
from packwell.formats.peft.files import HUB_NAME
from packwell.formats.reader_files import PLAIN_VOCABULARY, READER_FILES
from packwell.formats.trainer import check_not_trainer_output

_HUB_SOURCE = re.compile(rf"hf://(?P<repository>{HUB_NAME})(@(?P<revision>\w[\w./-]*))?")
NESTED_ONNX = "onnx/model.onnx"
_SETTINGS = re.compile(
    r"(config|modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    r"|chat_template\.jinja"
)


def open_folder(source: str | PathLike[str]) -> LocalFolder:
    """Return the folder at a path, or download the one at `hf://ORG/NAME[@REVISION]`."""
    if isinstance(source, LocalFolder):
        return source
    if not isinstance(source, str | PathLike):
        raise InvalidParameter(f"the source is {reprlib.repr(source)}, and must be a path or hf://")
    if isinstance(source, str) and source.startswith("hf:"):
        return _download(source)
    try:
        return _local_folder(Path(source))
    except OSError as error:
        raise InvalidParameter(f"cannot open {reprlib.repr(source)}: {error.strerror}") from error


def setting_files(names: Collection[str]) -> list[str]:
    """Pick the files at a folder's top that describe its model, its tokenizer or its processor."""
    unused = PLAIN_VOCABULARY if "tokenizer.json" in names else ()
    return [n for n in names if _SETTINGS.fullmatch(n) or (n in READER_FILES and n not in unused)]


def is_buildable(folder: LocalFolder) -> bool:
    """Return whether a folder holds the safetensors of one of the families."""
    return (folder.has(WEIGHTS) or folder.has(SHARD_INDEX)) and _is_known_family(folder)


def _local_folder(path: Path) -> LocalFolder:
    if path.is_file():
        raise InvalidParameter(f"{path} is a file: give the folder that holds the model")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path)) and not path.exists():
        raise NotFound(f"there is no model folder {path}. To download it, write hf://{path}")
    check_not_trainer_output(path)
    return LocalFolder(path)


def onnx_file(folder: LocalFolder, names: Collection[str] | None = None) -> str | None:
    """Return the ONNX file that the folder is served as, or None if its graph is to be built.

    `names` lists the files of a folder that is not all there yet.
    """
    if names is None:
        names = [path.name for path in folder.path.glob("*")]
        names += filter(folder.has, [NESTED_ONNX])
    if ADAPTER_CONFIG in names:
        raise UnsupportedParameter(
            "the folder holds an adapter, which needs its base too: push it as an adapter, or "
            "write pw.Encoder(BASE, adapter=FOLDER)"
        )
    at_top = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.onnx", name))
    if "model.onnx" in at_top:
        return "model.onnx"
    if len(at_top) > 1:
        raise InvalidParameter(f"the folder has {at_top}: name the one to serve model.onnx")
    if at_top:
        return at_top[0]
    is_built = _is_known_family(folder) and (WEIGHTS in names or SHARD_INDEX in names)
    return NESTED_ONNX if NESTED_ONNX in names and not is_built else None


def _is_known_family(folder: LocalFolder) -> bool:
    config = folder.settings("config.json")
    return str(config.get("model_type")) in FAMILIES and not config.get("auto_map")


def _download(source: str) -> LocalFolder:
    from huggingface_hub import errors  # The import is slow, and a local folder does not need it.

    if not (parts := _HUB_SOURCE.fullmatch(source)):
        raise InvalidParameter(f"{reprlib.repr(source)} is not hf://ORG/NAME[@REVISION]")
    try:
        return _snapshot(parts["repository"], parts["revision"])
    except Error:
        raise
    except errors.GatedRepoError as error:
        raise Unauthorized(f"{source} is gated: accept its terms, and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise NotFound(f"there is no {source}: check the name, or set HF_TOKEN") from error
    except errors.HFValidationError as error:
        raise InvalidParameter(f"{source}: {error}") from error
    except Exception as error:  # The library passes on those of its HTTP client and of the disk.
        raise Unavailable(f"cannot download {source}: {error}") from error


def _snapshot(repository: str, revision: str | None) -> LocalFolder:
    """Download the settings, and then the weights that they call for."""
    from huggingface_hub import list_repo_files, snapshot_download

    def fetch(names: list[str], offline: bool = False) -> LocalFolder:
        patterns = list(map(glob.escape, names))
        path = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=offline
        )
        return LocalFolder(str(path), repository)

    try:
        names = list_repo_files(repository, revision=revision)
    except Exception as error:
        try:  # An earlier download serves while the Hub cannot be asked.
            return fetch(["config.json"], offline=True)
        except OSError:
            raise error from None
    if ADAPTER_CONFIG in names:
        return fetch([name for name in (*ADAPTER_FILES, *beside.NAMES) if name in names])
    settings = setting_files(names)
    if not settings:
        raise InvalidParameter(f"hf://{repository} has no config.json, tokenizer or processor")
    return fetch(settings + _model_files(fetch(settings), names))


def _model_files(folder: LocalFolder, names: list[str]) -> list[str]:
    if graph := onnx_file(folder, names):
        weights = [name for name in names if name.startswith(graph)]  # with its external data
        module_files = ["config.json"]
    elif not _is_known_family(folder):
        return []  # The importer says why it is refused.
    elif WEIGHTS in names or SHARD_INDEX in names:
        shards = [name for name in names if re.fullmatch(r"model-[^/]*\.safetensors", name)]
        weights = [WEIGHTS] if WEIGHTS in names else [SHARD_INDEX, *shards]
        module_files = ["config.json", WEIGHTS]
    else:
        raise UnsupportedParameter(
            f"the model has no {WEIGHTS}, and a pickle such as pytorch_model.bin is never loaded: "
            "load it with transformers, and write a folder with save_pretrained"
        )
    wanted = {f"{module.path}/{file}" for module in read_modules(folder) for file in module_files}
    return weights + [name for name in names if name in wanted]
