"""Finds the base of an adapter that is to be registered, for the store and for `repository`."""

from collections.abc import Collection

import numpy as np

from packwell.errors import InvalidParameter, NotFound
from packwell.formats.peft.files import CONFIG, base_name, module_names, read_config
from packwell.operators import Source
from packwell.store.loading.model_loader import AdapterFiles
from packwell.store.loading.model_parts import ModelParts
from packwell.store.records import Registration
from packwell.store.registrar import Registrar


class AdapterRequest:
    """Make it before taking the write lock, since it may have to upgrade the base."""

    def __init__(
        self,
        registrar: Registrar,
        config: bytes,
        weights: bytes,
        base: str | None = None,
        base_version: int | None = None,
        ignore_modules: Collection[str] = (),
    ) -> None:
        self._registrar, self._options = registrar, read_config(config)
        self._name, self._version = base or base_name(self._options), base_version
        if not self._name:
            raise InvalidParameter(f"{CONFIG} has no base_model_name_or_path: name the base")
        self._ignored = module_names(ignore_modules)
        self._weights = Source.of(np.frombuffer(weights, np.uint8))
        registrar.upgrade(self.base())

    def base(self) -> Registration:
        try:
            if self._version is None:
                return self._registrar.registry.default_version(self._name, "model")
            return self._registrar.registry.named(self._name, "model", self._version)[-1]
        except NotFound as error:
            raise NotFound(f"the adapter's base is missing: {error}") from None

    def on(self, base: Registration) -> tuple[ModelParts, AdapterFiles]:
        files = AdapterFiles(self._options, self._weights, base.name, base.version, self._ignored)
        return self._registrar.base_file(base), files
