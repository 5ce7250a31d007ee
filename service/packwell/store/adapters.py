"""Joins an adapter to its base, when it is registered and when that gets another precision."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from packwell.errors import Error, InvalidParameter, InvalidState, NotFound
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft.beside import LABELS, has_dense_module, inherited, names_head
from packwell.formats.peft.files import (
    CONFIG,
    WEIGHTS,
    base_name,
    check_base,
    module_names,
    read_config,
)
from packwell.models.precision import Precision, checked_precision
from packwell.operators import Source
from packwell.store.loading.definitions import AdapterDefinition
from packwell.store.loading.sources import ADAPTER_LABELS, OpenSource, has_folder
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.records import Followers, Registration, check_name
from packwell.store.registrar import Registrar
from packwell.store.upstream import retried


class AdapterRequest:
    """An adapter's files, and the name of its base. `beside` has the other files of its folder.

    A `precision` must be the base's, which the adapter has in any case.
    Make it before taking the write lock, since it may have to upgrade the base.
    """

    def __init__(
        self,
        registrar: Registrar,
        config: bytes,
        weights: bytes,
        base: str | None = None,
        base_version: int | None = None,
        ignore_modules: Collection[str] = (),
        *,
        beside: Mapping[str, bytes] = {},
        allow_other_base: bool = False,
        precision: Precision | None = None,
        by: Principal = UNRESTRICTED,
    ) -> None:
        self._precision, self._by = checked_precision(precision), by
        self._registrar, self._options = registrar, read_config(config)
        self._name, self._version = base or base_name(self._options), base_version
        if not self._name:
            raise InvalidParameter(f"{CONFIG} has no base_model_name_or_path: name the base")
        self._config, self._beside, self._allows_other_base = config, beside, allow_other_base
        self._ignored = module_names(ignore_modules)
        self._weights = Source.of(np.frombuffer(weights, np.uint8))
        registrar.upgrade(registrar.upstream.looking_first(self.base))

    def base(self) -> Registration:
        """Return the version that was named, or else the one that answers now."""
        check_name(self._name)
        try:
            self._by.check_sees(self._name, "model")
            if self._version is None:
                return self._registrar.registry.default_version(self._name, "model")
            return self._registrar.registry.named(self._name, "model", self._version)[-1]
        except NotFound as error:
            raise NotFound(f"the adapter's base is missing: {error}") from None

    def on(self, base: Registration) -> OpenSource:
        """Return the source of the adapted model: the base's files, with the adapter's."""
        opened = self._registrar.definitions.source(base)
        if opened.source.adapter:
            raise InvalidState(f"{base.label!r} has an adapter itself, and cannot be a base")
        if self._precision not in (None, base.precision):
            raise InvalidParameter(
                f"precision is {self._precision!r}, and the base {base.label!r} has "
                f"{repr(base.precision) if base.precision else 'none'}. An adapter follows its "
                "base: leave its precision out, or register the base with that one"
            )
        if not self._allows_other_base:
            check_base(self._options, opened.source.repository)
        if names_head(self._beside):
            _check_may_have_labels(base)
        side_files = {WEIGHTS: opened.blobs.keep(self._weights)}
        contents = {CONFIG: self._config, **self._beside}
        files = side_files | {name: opened.blobs.keep_bytes(own) for name, own in contents.items()}
        adapter = AdapterDefinition(self._options, base.name, base.version, self._ignored, files)
        # Such an adapter on an ONNX file is still right on tensors.
        lacks_dense = isinstance(opened.files, OnnxFile) and has_dense_module(self._beside)
        if has_folder(opened.source) and not lacks_dense:
            of_base = opened.source.side_files
            side_files |= {name: of_base[name] for name in inherited(of_base, self._beside)}
            for name in self._beside:
                side_files[ADAPTER_LABELS if name == LABELS else name] = files[name]
        return replace(
            opened, source=replace(opened.source, side_files=side_files, adapter=adapter)
        )


def follow_base(
    registrar: Registrar, base: Registration, by: Principal = UNRESTRICTED
) -> Followers | None:
    """Give a replaced base's precision to those of its adapters that have another, and `by` owns.

    The write lock must be free. Each adapter is a change of its own, and one that fails stays.
    """
    if "adapter" in base.parameters:
        return None
    registry, followed, left_behind = registrar.registry, 0, {}
    # Read on first use, so that a failure is reported for each adapter.
    base_weights = cache(lambda: _weights(registrar.definitions.source(base)))
    holdings = cache(lambda: registrar.holdings.of(by))

    @retried
    def follow(name: str, version: int) -> bool:
        with registrar.locked_for(by, name):
            adapter, latest = registry.find(name, version), registry.find(base.name, base.version)
            if not (adapter and latest and latest.digest == base.digest):
                return False  # A later push of the base sees to its adapters.
            opened = registrar.definitions.source(adapter)
            if not opened.source.adapter or _weights(opened) != base_weights():
                raise InvalidState("it has the weights of an earlier base: push it again")
            with registrar.changing(name, [version], holdings()) as change:
                registrar.restage(change, adapter, opened.with_precision(base.precision))
        return True

    for name, version in registry.usage.adapters_on(base.name, base.version, base.precision):
        try:
            followed += by.owns(name) and follow(name, version)
        except Error as error:
            left_behind[label := f"{name}:{version}"] = str(error)
            logging.getLogger("packwell").warning(
                "%s cannot take the precision of its base %s: %s", label, base.label, error
            )
    return Followers(followed, left_behind) if followed or left_behind else None


def _weights(opened: OpenSource) -> set[str]:
    """Return the parts with tensors. The first has the settings, which may have been saved anew."""
    return set(opened.source.parts[1:])


def _check_may_have_labels(base: Registration) -> None:
    """Refuse a base on which no adapter has labels. One of a known family takes any head."""
    task = base.task
    if not task:
        raise InvalidParameter(
            f"labels and problem_type would have no effect, since the base {base.label!r} takes "
            "only tensors: leave them out, or register the base as a folder with its tokenizer or "
            "its image processor"
        )
    if base.type == OnnxFile.format and not task["labels"]:
        raise InvalidParameter(
            f"labels and problem_type would have no effect, since the base {base.label!r} is an "
            "export with no head: leave them out"
        )
