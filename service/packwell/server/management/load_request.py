"""Reads the parameters of the protocol's `load`: a configuration, and the model's files."""

import re
from collections.abc import Mapping

from packwell.errors import InvalidParameter, TooLarge
from packwell.formats.peft.files import module_names
from packwell.models.precision import checked_precision
from packwell.store import CONFIG_FILE, GivenConfig, ModelConfig, TritonConfig
from packwell.wire.documents import brief

MOST_PARAMETERS = 256

_MODEL_FILE = re.compile(r"([1-9][0-9]{0,8})/([\w.-]+)", re.ASCII)


class LoadRequest:
    """Sorts the parameters into a `config`, the `models` by version, and their options.

    The names of the files never reach the disk.
    """

    def __init__(self, parameters: Mapping[str, str | bytes]) -> None:
        if len(parameters) > MOST_PARAMETERS:
            raise TooLarge(
                f"a load has {len(parameters)} parameters; it may have {MOST_PARAMETERS}"
            )
        files = {}
        for key, content in parameters.items():
            if key.startswith("file:") and isinstance(content, bytes):
                files[key.removeprefix("file:")] = content
            elif key not in ("config", "ignore_modules", "precision"):
                raise _unknown(key)
        self.config: GivenConfig | None = None
        if "config" in parameters:
            self.config = GivenConfig.from_json(parameters["config"], files)
        elif CONFIG_FILE in files:
            self.config = GivenConfig(TritonConfig.from_text(files[CONFIG_FILE]), files)
        self.models = self._models_among(files)
        self.precision = checked_precision(parameters.get("precision"))
        if self.precision and not self.models:
            raise InvalidParameter(
                "precision is for the model files of a load, and this one has none: push a stored "
                "model again with that precision, or set it in a folder's packwell.json"
            )
        self.ignore_modules: tuple[str, ...] | None = None
        if (modules := parameters.get("ignore_modules")) is not None:
            if self.models or not isinstance(modules, str | list):
                raise InvalidParameter(
                    "ignore_modules must be a string of names with commas, for a stored adapter"
                )
            self.ignore_modules = module_names(modules)

    def checked_config(self, stored: ModelConfig | None) -> ModelConfig | None:
        """Return the request's configuration after checking it, or None if it has none.

        A label file that the request lacks is taken from the `stored` configuration.
        """

        def read_stored(path: str, nbytes: int) -> bytes:
            if stored and path in stored.label_files:
                return stored.label_files[path].encode()[:nbytes]
            raise InvalidParameter(f"the request has no file {brief(path)}")

        return self.config.checked(read_stored) if self.config else None

    def _models_among(self, files: Mapping[str, bytes]) -> dict[int, bytes]:
        """Return each version's model file, or raise for a file that has no place in a load."""
        parsed = self.config.parsed if self.config else None
        side_files = {CONFIG_FILE, *(parsed.named_files if parsed else ())}
        model_file_name = parsed.model_file if parsed else ""
        models: dict[int, bytes] = {}
        for path in sorted(files.keys() - side_files):
            match = _MODEL_FILE.fullmatch(path)
            if not match or int(match[1]) in models:
                raise _unknown(f"file:{path}")
            if model_file_name and match[2] != model_file_name:
                raise InvalidParameter(
                    f"default_model_filename is {brief(model_file_name)}, "
                    f"and the request has {brief(path)}"
                )
            if not model_file_name and not path.endswith(".onnx"):
                raise _unknown(f"file:{path}")
            models[int(match[1])] = files[path]
        return models


def _unknown(key: str) -> InvalidParameter:
    return InvalidParameter(
        f"the parameter {brief(key)} is unknown or repeats a version; a load takes ignore_modules, "
        "config, the files that this names, one file:VERSION/model.onnx for each version, and "
        "their precision"
    )
