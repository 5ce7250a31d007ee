"""The store keeps names, source weights and caches on disk, and loads models from them.

The layers above use it through `Store`, with the records and rules that are named here.
"""

from packwell.store.catalogue import Listed, Listing, Location
from packwell.store.configuration.model_config import ModelConfig, Side, WarmUp, WarmUpInput
from packwell.store.configuration.signature import ServedTensor, Shape, has_shape
from packwell.store.configuration.triton_config import CONFIG_FILE, GivenConfig, TritonConfig
from packwell.store.families import Family, Share
from packwell.store.loading.parts_upload import MOST_PARTS, Digest
from packwell.store.maintenance.backups import back_up, restore
from packwell.store.maintenance.packing import Packed, pack
from packwell.store.maintenance.providing import provide
from packwell.store.maintenance.verification import Finding, verify
from packwell.store.principals import Key, KeyRights, Moment, Principal
from packwell.store.pushed_files import PushedFiles
from packwell.store.records import (
    DEFAULT_CACHE,
    NAME_PATTERN,
    Destination,
    Followers,
    Registered,
    Registration,
    Scanned,
    Servable,
    Task,
    check_name,
)
from packwell.store.remote.collection import collect_garbage
from packwell.store.remote.identity import read_identity
from packwell.store.remote.replica import RemoteStatus
from packwell.store.repository.folder_options import FILE as OPTIONS_FILE
from packwell.store.repository.folder_options import FolderOptions
from packwell.store.repository.model_folders import list_model_files
from packwell.store.repository.scan import FolderAbsent
from packwell.store.residency.loaded_models import LoadWaits
from packwell.store.residency.memory_budget import MemoryBudget
from packwell.store.store import Store
from packwell.store.tenants.keys import Issued, KeyLookup, Keys
from packwell.store.tenants.usage_log import UsageHour, UsageLog, UsagePage, UsageQuery

__all__ = [
    "CONFIG_FILE",
    "DEFAULT_CACHE",
    "MOST_PARTS",
    "NAME_PATTERN",
    "OPTIONS_FILE",
    "Destination",
    "Digest",
    "Family",
    "Finding",
    "FolderAbsent",
    "FolderOptions",
    "Followers",
    "GivenConfig",
    "Issued",
    "Key",
    "KeyLookup",
    "KeyRights",
    "Keys",
    "Listed",
    "Listing",
    "LoadWaits",
    "Location",
    "MemoryBudget",
    "ModelConfig",
    "Moment",
    "Packed",
    "Principal",
    "PushedFiles",
    "Registered",
    "Registration",
    "RemoteStatus",
    "Scanned",
    "Servable",
    "ServedTensor",
    "Shape",
    "Share",
    "Side",
    "Store",
    "Task",
    "TritonConfig",
    "UsageHour",
    "UsageLog",
    "UsagePage",
    "UsageQuery",
    "WarmUp",
    "WarmUpInput",
    "back_up",
    "check_name",
    "collect_garbage",
    "has_shape",
    "list_model_files",
    "pack",
    "provide",
    "read_identity",
    "restore",
    "verify",
]
