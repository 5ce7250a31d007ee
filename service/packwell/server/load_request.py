"""The parameters of the protocol's `load`: a configuration, and files in place of a folder."""

import re
from collections.abc import Mapping

from packwell.errors import InvalidParameter
from packwell.store import triton_config
from packwell.store.triton_config import TritonConfig
from packwell.wire.documents import brief

_MODEL_FILE = re.compile(r"([1-9][0-9]{0,8})/([\w.-]+)", re.ASCII)


class LoadRequest:
    """The names of its files never reach the disk."""

    def __init__(self, parameters: Mapping[str, str | bytes]) -> None:
        self._files = {key: value for key, value in parameters.items() if key != "config"}
        self.config = config = (
            TritonConfig.from_json(parameters["config"], self._read)
            if "config" in parameters
            else None
        )
        self.models: dict[int, bytes] = {}
        named = config.named_files if config else set()
        for key, content in self._files.items():
            if not isinstance(content, bytes) or not key.startswith("file:"):
                raise _unknown(key)
            if (path := key.removeprefix("file:")) in named or path == triton_config.FILE:
                continue
            match = _MODEL_FILE.fullmatch(path)
            if not match or int(match[1]) in self.models:
                raise _unknown(key)
            if not path.endswith(".onnx") and match[2] != (config and config.model_file):
                raise _unknown(key)
            self.models[int(match[1])] = content

    def _read(self, path: str) -> bytes:
        content = self._files.get(f"file:{path}")
        if not isinstance(content, bytes) or len(content) > triton_config.MOST_BYTES:
            limit = triton_config.MOST_BYTES
            raise InvalidParameter(f"the request has no file {brief(path)} of up to {limit} bytes")
        return content


def _unknown(key: str) -> InvalidParameter:
    return InvalidParameter(
        f"the parameter {brief(key)} is unknown or repeats a version; a load takes config, the "
        "files that this names, and one file:VERSION/model.onnx for each version"
    )
